"""From a description of a machine to its problems. Nothing here looks at the real one."""

from boxforge.doctor.facts import Machine
from boxforge.doctor.judging import hardware, packages, tools
from boxforge.doctor.judging.problem import ERROR, NOTE, Problem

__all__ = ["ERROR", "NOTE", "Problem", "judge"]


def judge(machine: Machine) -> list[Problem]:
    """Errors come first, and among them the likely causes of the others."""
    checks = (*hardware.CHECKS, *packages.CHECKS, *tools.CHECKS)
    problems = [problem for check in checks for problem in check(machine)]
    return sorted(problems, key=lambda problem: problem.severity != ERROR)
