"""Checks that a converted model gives the original's detections."""

from boxforge.verify.accuracy import labels_for
from boxforge.verify.feeding import images_for
from boxforge.verify.files import verify, verify_files, verify_prepared
from boxforge.verify.run import Progress, verify_models
from boxforge.verify.verdict import Verdict

__all__ = [
    "Progress",
    "Verdict",
    "images_for",
    "labels_for",
    "verify",
    "verify_files",
    "verify_models",
    "verify_prepared",
]
