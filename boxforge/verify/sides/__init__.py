"""What `verify` can compare: an original, a converted model, an engine, or saved results."""

from boxforge.verify.sides.converted import ConvertedSide, EngineSide
from boxforge.verify.sides.original import OriginalSide
from boxforge.verify.sides.saved import ResultsWriter, SavedSide, is_results
from boxforge.verify.sides.side import Group, Observation, Side, SideInfo

__all__ = [
    "ConvertedSide",
    "EngineSide",
    "Group",
    "Observation",
    "OriginalSide",
    "ResultsWriter",
    "SavedSide",
    "Side",
    "SideInfo",
    "is_results",
]
