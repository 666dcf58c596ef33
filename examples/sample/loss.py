"""The training loss. Objects never overlap, so an anchor learns the one box that covers it."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .network import ANGLE_OFFSET, ANGLE_SCALE, BINS, BoxDecoder, Logits
from .probiou import probiou

LOWEST_TARGET_ANGLE = ANGLE_OFFSET + (ANGLE_SCALE - math.pi) / 2
# This close to the wrap-around, either of a box's two equivalent angles counts as right.
WRAP_TOLERANCE = 0.25


def side_distances(boxes: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the [..., 4] distances from points to the left, top, right and bottom sides."""
    cx, cy, width, height, angle = boxes.unbind(-1)
    along = (x - cx) * angle.cos() + (y - cy) * angle.sin()
    across = (y - cy) * angle.cos() - (x - cx) * angle.sin()
    sides = [width / 2 + along, height / 2 + across, width / 2 - along, height / 2 - across]
    return torch.stack(sides, dim=-1)


def target_angle(true_angle: Tensor, predicted_angle: Tensor) -> Tensor:
    wrapped = (true_angle - LOWEST_TARGET_ANGLE) % math.pi
    predicted = predicted_angle - LOWEST_TARGET_ANGLE
    nearest = wrapped + math.pi * ((predicted - wrapped) / math.pi).round()
    allowed = (nearest > -WRAP_TOLERANCE) & (nearest < math.pi + WRAP_TOLERANCE)
    return torch.where(allowed, nearest, wrapped) + LOWEST_TARGET_ANGLE


def detection_loss(logits: Logits, decoder: BoxDecoder, boxes: Tensor, classes: Tensor) -> Tensor:
    """Score a batch against [B, N, 5] boxes and [B, N] classes; padding boxes have no area."""
    x, y = decoder.cell_x * decoder.strides, decoder.cell_y * decoder.strides
    covered = side_distances(boxes[:, :, None], x, y).amin(dim=-1) > 0
    image, label, anchor = covered.nonzero(as_tuple=True)

    predicted = decoder(logits)[image, anchor]
    truth = boxes[image, label]
    truth[:, 4] = target_angle(truth[:, 4], predicted[:, 4].detach())
    overlap = probiou(predicted, truth)
    angle_loss = functional.smooth_l1_loss(predicted[:, 4], truth[:, 4], beta=0.1)

    # Sharing a distance between its two nearest bins makes the expected bin equal to it.
    cells = side_distances(truth, x[anchor], y[anchor]) / decoder.strides[anchor, None]
    bin_shares = (1 - (cells.reshape(-1, 1) - torch.arange(BINS)).abs()).clamp(min=0)
    side_logits = logits.sides[image, :, anchor].reshape(-1, BINS)
    side_loss = functional.cross_entropy(side_logits, bin_shares)

    # A score learns its own box's overlap, so that suppression keeps the best-placed box.
    scores = torch.zeros_like(logits.classes)
    scores[image, classes[image, label], anchor] = overlap.detach()
    score_loss = functional.binary_cross_entropy_with_logits(
        logits.classes, scores, reduction="sum"
    ) / len(anchor)
    return score_loss + 2 * (1 - overlap).mean() + angle_loss + 0.5 * side_loss
