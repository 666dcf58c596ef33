"""The command `check-op`: tests a user's op from its declaration alone."""

from boxforge.op_checks.checking import check_op
from boxforge.op_checks.results import Cause, OpCheck

__all__ = ["Cause", "OpCheck", "check_op"]
