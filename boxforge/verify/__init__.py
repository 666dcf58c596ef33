"""Checks that two ways of running a detector give the same detections."""

from boxforge.verify.accuracy import labels_for
from boxforge.verify.feeding import images_for
from boxforge.verify.files import files_read, verify, verify_files, verify_prepared
from boxforge.verify.run import Progress, verify_models
from boxforge.verify.settings import Settings
from boxforge.verify.verdict import Verdict

__all__ = [
    "Progress",
    "Settings",
    "Verdict",
    "files_read",
    "images_for",
    "labels_for",
    "verify",
    "verify_files",
    "verify_models",
    "verify_prepared",
]
