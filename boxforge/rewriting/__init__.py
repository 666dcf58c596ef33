"""From an exported model to a converted one. `passes.PASSES` is the list of what is done."""

from boxforge.rewriting.options import RewriteOptions
from boxforge.rewriting.passes import Draft
from boxforge.rewriting.result import Rewrite, preprocessing_section
from boxforge.rewriting.stages import finish_model, prepare, recognise_model

__all__ = [
    "Draft",
    "Rewrite",
    "RewriteOptions",
    "finish_model",
    "prepare",
    "preprocessing_section",
    "recognise_model",
]
