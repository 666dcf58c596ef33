"""A head spec to fill in, for a model whose file lacks the decode."""

from __future__ import annotations

import contextlib
import json
import textwrap
from collections.abc import Mapping

import numpy as np
import onnx

from boxforge.errors import InputError
from boxforge.graph_rewrite.detector.heads.spec.activations import already_squashed
from boxforge.graph_rewrite.detector.heads.spec.evidence import RawOutputs
from boxforge.graph_rewrite.detector.heads.spec.fit import fit, place_outputs
from boxforge.graph_rewrite.detector.heads.spec.layouts import GridLayout
from boxforge.graph_rewrite.detector.heads.spec.loading import PRESETS, load_head_spec
from boxforge.graph_rewrite.detector.heads.spec.spec import BLANK, FORMAT, HeadSpec

_MISSING = (
    "The file does not say how its outputs become boxes: the order of each anchor's values, "
    "the box coding, any anchor sizes, and how images are prepared."
)
_KEYS = """\
format = {format}
fields = ["{blank}"]  # each anchor's values in order, from: box, objectness, class, angle, extras
box_coding = "{blank}"  # "distances" to the four sides, or "offsets" of centre and size
strides = {strides}
# For distances:
# bins = "{blank}"  # DFL bins for each side, or 1 for plain distances
# For offsets:
# centre_activation = "{blank}"  # "sigmoid", "tanh" or "none"
# size_activation = "{blank}"  # "exp", "squared_sigmoid" or "image_sigmoid"
# anchors = {anchors}  # width, height, ... in pixels for each stride; or "stride"

[preprocessing]
resize = "{blank}"  # "centred-letterbox", "top-left-letterbox" or "stretch"
channel_order = "{blank}"  # "rgb" or "bgr"
scale = "{blank}"  # divides the pixels: 255 or 1. Then mean and std, if any
"""


def template(
    model: onnx.ModelProto,
    sample_feeds: Mapping[str, np.ndarray],
    image_input: str,
    size_axes: tuple[int, int],
) -> str:
    """Valid TOML, whose comments say what is missing. It loads only once it is filled in."""
    evidence = RawOutputs(model, sample_feeds, image_input, size_axes)
    lines = textwrap.wrap(_MISSING, 96)
    for name, array in evidence.outputs.items():
        lines.append(f"  output {json.dumps(name)}: {list(array.shape)}")
    if presets := _fitting_presets(evidence):
        lines.append("These presets fit the shapes. Give --head the one of the model's family:")
        for classes, names in presets.items():
            lines.append(f"  with {classes} class{'es' * (classes > 1)}: {', '.join(names)}")
        lines.append("Or fill in this spec, and give --head its path.")
    else:
        lines.append("No preset fits the shapes. Fill in this spec, and give --head its path.")
    strides = _strides(evidence)
    keys = _KEYS.format(
        format=FORMAT,
        blank=BLANK,
        strides=json.dumps(strides or [BLANK]),
        anchors=json.dumps([[BLANK]] * max(len(strides), 1)),
    )
    return "".join(f"# {line}\n" for line in lines) + keys


def _fitting_presets(evidence: RawOutputs) -> dict[int, list[str]]:
    """By the number of classes that each would find, which tells a user the most."""
    presets: dict[int, list[str]] = {}
    for name in PRESETS:
        with contextlib.suppress(InputError):
            spec = load_head_spec(name)
            assert isinstance(spec, HeadSpec)
            fitted = fit(spec, evidence)
            already_squashed(spec, fitted, evidence)
            presets.setdefault(fitted.classes, []).append(name)
    return dict(sorted(presets.items()))


def _strides(evidence: RawOutputs) -> list[int]:
    layouts = [layout for slots in range(1, 10) for layout in GridLayout.distinct(slots)]
    placed = max((place_outputs(layout, evidence) for layout in layouts), key=len)
    return sorted({level.stride for output in placed for level in output.levels})
