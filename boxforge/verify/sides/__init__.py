"""What `verify` can compare: an original, a converted model, an engine, or saved results."""

from boxforge.verify.sides.converted import ConvertedSource, EngineSource
from boxforge.verify.sides.original import OriginalSource, OtherExportSource
from boxforge.verify.sides.saved import ResultsWriter, SavedSource, is_results
from boxforge.verify.sides.source import Facts, Group, Observation, Source

__all__ = [
    "ConvertedSource",
    "EngineSource",
    "Facts",
    "Group",
    "Observation",
    "OriginalSource",
    "OtherExportSource",
    "ResultsWriter",
    "SavedSource",
    "Source",
    "is_results",
]
