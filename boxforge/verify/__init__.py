"""Checks that two ways of running a detector give the same detections.

There is one way into a run: `Run(open_sides(subjects, images, settings)).to_the_end()`.
`sides` opens what is compared, `judge` holds the checks, `diagnose` explains a failure, and
`layers` finds where two graphs part.
"""

from boxforge.verify.files import all_inputs, files_read, verify, verify_files
from boxforge.verify.judge.accuracy import labels_for
from boxforge.verify.judge.setup import check_same_input
from boxforge.verify.run import Progress, Run
from boxforge.verify.settings import Settings
from boxforge.verify.sides.opening import open_sides
from boxforge.verify.sides.subject import Subject
from boxforge.verify.verdict import Verdict

__all__ = [
    "Progress",
    "Run",
    "Settings",
    "Subject",
    "Verdict",
    "all_inputs",
    "check_same_input",
    "files_read",
    "labels_for",
    "open_sides",
    "verify",
    "verify_files",
]
