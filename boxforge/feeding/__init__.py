"""What a model is run on: images under one preprocessing spec, or ready tensors."""

from boxforge.feeding.feeder import ImageFeeder, Item, checked_samples
from boxforge.feeding.request import PreprocessingLike, Request
from boxforge.feeding.resolving import Resolved, resolve_preprocessing
from boxforge.feeding.samples import Sample, find_samples, sample_files

__all__ = [
    "ImageFeeder",
    "Item",
    "PreprocessingLike",
    "Request",
    "Resolved",
    "Sample",
    "checked_samples",
    "find_samples",
    "resolve_preprocessing",
    "sample_files",
]
