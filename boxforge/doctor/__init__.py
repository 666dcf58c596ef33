"""What this machine has, what is wrong with it, and whether the plugin works on it."""

from boxforge.doctor.gathering import gather
from boxforge.doctor.machine import Machine
from boxforge.doctor.problems import Problem, judge
from boxforge.doctor.report import Report, examine

__all__ = ["Machine", "Problem", "Report", "examine", "gather", "judge"]
