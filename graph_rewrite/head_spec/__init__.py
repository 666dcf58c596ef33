"""Head specs: the decode of a raw head as a short TOML table, appended to the model as nodes."""

from boxforge.graph_rewrite.head_spec.blank import template
from boxforge.graph_rewrite.head_spec.decode import SpecDecoded, with_decode
from boxforge.graph_rewrite.head_spec.loading import PRESETS, load_head_spec, load_preprocessing
from boxforge.graph_rewrite.head_spec.spec import HeadSpec

__all__ = [
    "PRESETS",
    "HeadSpec",
    "SpecDecoded",
    "load_head_spec",
    "load_preprocessing",
    "template",
    "with_decode",
]
