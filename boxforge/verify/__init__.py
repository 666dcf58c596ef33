"""Checks that a converted model gives the original's detections."""

from boxforge.verify.feeding import images_for
from boxforge.verify.files import verify, verify_prepared
from boxforge.verify.run import Progress, verify_models
from boxforge.verify.verdict import Verdict

__all__ = ["Progress", "Verdict", "images_for", "verify", "verify_models", "verify_prepared"]
