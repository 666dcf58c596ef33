"""The detector's convolutions, and the decoding of their outputs into rotated boxes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .scenes import CLASS_NAMES, IMAGE_SIZE

STRIDES = (8, 16)
ANCHOR_COUNT = sum((IMAGE_SIZE // stride) ** 2 for stride in STRIDES)
BINS = 12
# Boxes repeat every half turn. The extra quarter keeps every target off the sigmoid's flat ends.
ANGLE_SCALE = 1.25 * math.pi
ANGLE_OFFSET = -0.375 * math.pi


class Logits(NamedTuple):
    """Head outputs over A anchors, ordered by level and then row-major."""

    sides: Tensor  # [B, 4 * BINS, A]: left, top, right, bottom
    classes: Tensor  # [B, C, A]
    angle: Tensor  # [B, 1, A]


def conv_block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.block = conv_block(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.block(features)


class Head(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.sides = nn.Conv2d(channels, 4 * BINS, 1)
        self.classes = nn.Conv2d(channels, len(CLASS_NAMES), 1)
        self.angle = nn.Conv2d(channels, 1, 1)
        # Most cells are background; starting there stops them from swamping the first steps.
        nn.init.constant_(self.classes.get_parameter("bias"), -4.0)

    def forward(self, features: Tensor) -> list[Tensor]:
        return [conv(features).flatten(2) for conv in (self.sides, self.classes, self.angle)]


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone8 = nn.Sequential(
            conv_block(3, 16, stride=2),
            conv_block(16, 32, stride=2),
            conv_block(32, 48, stride=2),
            Residual(48),
        )
        self.backbone16 = nn.Sequential(conv_block(48, 64, stride=2), Residual(64), Residual(64))
        self.upsample = nn.Upsample(scale_factor=2, mode="nearest")
        self.neck8 = nn.Sequential(conv_block(48 + 64, 48, kernel=1), Residual(48), Residual(48))
        self.neck16 = nn.Sequential(conv_block(64, 48, kernel=1), Residual(48))
        self.head8 = Head(48)
        self.head16 = Head(48)

    def forward(self, images: Tensor) -> Logits:
        fine = self.backbone8(images)
        coarse = self.backbone16(fine)
        level8 = self.head8(self.neck8(torch.cat([fine, self.upsample(coarse)], dim=1)))
        level16 = self.head16(self.neck16(coarse))
        return Logits(*(torch.cat(pair, dim=2) for pair in zip(level8, level16, strict=True)))


def make_anchors() -> tuple[Tensor, Tensor]:
    """Return each anchor's centre in cells, [2, A] as x then y, and its stride, [A]."""
    cells = [
        (column + 0.5, row + 0.5, stride)
        for stride in STRIDES
        for row in range(IMAGE_SIZE // stride)
        for column in range(IMAGE_SIZE // stride)
    ]
    table = torch.tensor(cells).T.contiguous()
    return table[:2].clone(), table[2].clone()


class BoxDecoder(nn.Module):
    """Turns logits into [B, A, 5] boxes: cx, cy, w, h in pixels, and radians."""

    def __init__(self) -> None:
        super().__init__()
        (self.cell_x, self.cell_y), self.strides = make_anchors()
        self.bin_values = torch.arange(BINS, dtype=torch.float32).reshape(BINS, 1)

    def forward(self, logits: Logits) -> Tensor:
        weights = logits.sides.reshape(-1, 4, BINS, ANCHOR_COUNT).softmax(dim=2)
        distances = (weights * self.bin_values).sum(dim=2)
        left, top, right, bottom = (distances[:, side] for side in range(4))
        angle = logits.angle[:, 0].sigmoid() * ANGLE_SCALE + ANGLE_OFFSET
        cos, sin = angle.cos(), angle.sin()
        along, across = (right - left) / 2, (bottom - top) / 2
        cx = (self.cell_x + (along * cos - across * sin)) * self.strides
        cy = (self.cell_y + (along * sin + across * cos)) * self.strides
        width, height = (left + right) * self.strides, (top + bottom) * self.strides
        return torch.stack([cx, cy, width, height, angle], dim=2)
