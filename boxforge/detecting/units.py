"""How long one pixel of the input is in a model's boxes, along x and along y.

It is measured at the size in use. The record holds it only for the size at conversion, and early
files do not hold it at all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from boxforge.detecting.network import Arrays, Network
from boxforge.detections import Detections
from boxforge.graph.extract import part_of
from boxforge.graph_rewrite.detector.zoom import extent_of, own_zoom, zoom_of_boxes
from boxforge.models import ImageInput, open_session, run_on
from boxforge.ops import DECODE_NMS

#: Fractions of the image stay below this, and pixels lie far above it.
_LARGEST_FRACTION = 2


def pixel_by_size(boxes: np.ndarray, image: ImageInput) -> np.ndarray:
    """For boxes that are either in pixels or normalised."""
    if np.nanmedian(np.abs(boxes[..., :4])) >= _LARGEST_FRACTION:
        return np.ones(2)
    size = np.array(image.shape[:1:-1], np.float64)
    # A rotated box has one unit for both axes.
    return 1 / (size if boxes.shape[-1] == 4 else np.full(2, size.max()))


def pixel_at_the_op(
    network: Network, image: ImageInput, feeds: Arrays, operands: Sequence[np.ndarray]
) -> np.ndarray:
    """`operands` are the op's for `feeds`: a blank image, and the usual other inputs."""
    if network.nms.op is DECODE_NMS:
        extent = np.array(operands[0].shape[:1:-1]) * network.nms.values["strides"][0]
    elif (pixel := pixel_by_size(operands[0], image)).max() < 1:
        return pixel
    else:
        extent = extent_of(operands[0])
    return zoom_of_boxes(own_zoom(network.model, image, feeds), image, extent)


def scale_after_the_op(network: Network, feeds: Arrays) -> np.ndarray:
    """From the op's boxes to det_boxes, which are in the original's units."""
    node, values = network.nms.node, network.nms.values
    batch = max(len(one) for one in feeds.values() if one.ndim == 4)
    shape = batch, values["max_det"], 5 if values["box_kind"] == "rotated" else 4
    given = {
        node.output[0]: np.ones((batch, 1), np.int32),
        node.output[1]: np.ones(shape, np.float32),
    }
    if "det_boxes" in given:
        return np.ones(2)
    session = open_session(part_of(network.model, ["det_boxes"], given))
    return run_on(session, {**feeds, **given})["det_boxes"][0, 0, :2].astype(np.float64)


def scale_by_constants(
    detect: Callable[[Arrays], Detections], feeds: Arrays, usual: Arrays, names: Iterable[str]
) -> np.ndarray:
    """What the constants for these inputs do to the boxes, as Paddle's scale_factor does.

    `detect` must find something in `feeds`.
    """
    scale = np.ones(2)
    for name in (one for one in names if not np.array_equal(feeds[one], usual[one])):
        ours, plain = detect(feeds), detect({**feeds, name: usual[name]})
        rows = slice(min(len(ours), len(plain)))
        # One that changes the scores is more than a unit.
        if len(plain) and np.allclose(ours.scores[rows], plain.scores[rows], 0, 1e-6):
            lengths = [
                np.abs(one.boxes[rows, :4]).reshape(-1, 2, 2).sum(axis=1, dtype=np.float64)
                for one in (ours, plain)
            ]
            usable = (np.minimum(*lengths) > 0).all(axis=1)
            if usable.any():
                scale *= np.median(lengths[0][usable] / lengths[1][usable], axis=0)
    return scale
