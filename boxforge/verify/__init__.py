"""Checks that a converted model gives the original's detections."""

from boxforge.verify.run import Progress, verify, verify_models
from boxforge.verify.verdict import Verdict

__all__ = ["Progress", "Verdict", "verify", "verify_models"]
