"""The same tail in torch and torchvision ops, as the peer of the GPU benchmark."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from boxforge.oracle.decode import anchor_points
from boxforge.rules import HeadCoding, NmsRules

#: Boxes [B, K, 4 or 5], scores, classes and anchors [B, K]. Unused rows score 0.
Padded = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


class TorchTail:
    """It decodes only the best `rules.max_candidates`, which is kinder than the usual export."""

    def __init__(self, coding: HeadCoding, rules: NmsRules, maps: Sequence[torch.Tensor]) -> None:
        self._coding, self._rules, self._maps = coding, rules, maps
        grids = [(one.shape[2], one.shape[3]) for one in maps[: len(coding.strides)]]
        self._points, self._strides = (
            torch.tensor(one, dtype=torch.float32, device=maps[0].device)
            for one in anchor_points(grids, coding)
        )
        self._bins = torch.arange(coding.bins, dtype=torch.float32, device=maps[0].device)

    def with_a_matrix(self) -> Padded:
        """Fast suppression in fixed shapes, which a CUDA graph can capture."""
        boxes, scores, classes, anchors = self._candidates()
        overlap = _prob_iou(boxes) if self._coding.rotated else _box_iou(boxes)
        hits = (overlap > self._rules.iou_threshold) & (classes[:, :, None] == classes[:, None])
        scores, rows = scores.masked_fill(hits.triu(1).any(dim=1), 0).topk(self._rules.max_det)
        boxes = boxes.take_along_dim(rows[..., None], dim=1)
        return boxes, scores, classes.gather(1, rows), anchors.gather(1, rows)

    def with_torchvision(self) -> list[torch.Tensor]:
        """Greedy suppression of upright boxes: each image's anchors. It waits for the device."""
        from torchvision.ops import batched_nms

        kept = []
        for boxes, scores, classes, anchors in zip(*self._candidates(), strict=True):
            passing = int((scores > 0).sum())
            columns = boxes[:passing], scores[:passing], classes[:passing]
            rows = batched_nms(*columns, self._rules.iou_threshold)
            kept.append(anchors[rows[: self._rules.max_det]])
        return kept

    def _joined(self, group: int) -> torch.Tensor:
        levels = len(self._coding.strides)
        maps = self._maps[group * levels : (group + 1) * levels]
        return torch.cat([one.flatten(2) for one in maps], dim=2)

    def _candidates(self) -> Padded:
        best, classes = self._joined(1).max(dim=1)
        best, anchors = best.topk(self._rules.max_candidates)
        scores = best.float().sigmoid()
        scores = scores.masked_fill(scores <= self._rules.score_threshold, 0)

        sides = self._joined(0).take_along_dim(anchors[:, None], dim=2).float()
        weights = sides.transpose(1, 2).unflatten(2, (4, -1)).softmax(dim=3)
        before, after = ((weights * self._bins).sum(3) * self._strides[anchors, None]).chunk(2, 2)
        points = self._points[anchors]
        boxes = torch.cat([points - before, points + after], dim=2)
        if self._coding.rotated:
            turn = self._joined(2)[:, 0].gather(1, anchors).float().sigmoid()
            angle = turn * self._coding.angle_scale + self._coding.angle_offset
            (dx, dy), cos, sin = ((after - before) / 2).unbind(2), angle.cos(), angle.sin()
            centres = points + torch.stack([dx * cos - dy * sin, dx * sin + dy * cos], dim=2)
            boxes = torch.cat([centres, before + after, angle[..., None]], dim=2)
        return boxes, scores, classes.gather(1, anchors), anchors


def _box_iou(boxes: torch.Tensor) -> torch.Tensor:
    low, high = boxes.chunk(2, dim=2)
    sides = high[:, :, None].minimum(high[:, None]) - low[:, :, None].maximum(low[:, None])
    shared, areas = sides.clamp(min=0).prod(dim=3), (high - low).prod(dim=2)
    return shared / (areas[:, :, None] + areas[:, None] - shared)


def _prob_iou(boxes: torch.Tensor) -> torch.Tensor:
    x, y, w, h, angle = boxes.unbind(2)
    mean, spread = (w * w + h * h) / 24, (w * w - h * h) / 24
    stretch, shear = spread * (2 * angle).cos(), spread * (2 * angle).sin()
    xx, yy, xy = (one[:, :, None] + one[:, None] for one in (mean + stretch, mean - stretch, shear))
    dx, dy = (one[:, :, None] - one[:, None] for one in (x, y))
    determinant, root = xx * yy - xy * xy, w * h / 6
    exponent = (2 * xy * dx * dy - yy * dx * dx - xx * dy * dy) / (4 * determinant)
    affinity = exponent.exp() * (root[:, :, None] * root[:, None] / determinant).sqrt()
    return 1 - (1 - affinity).clamp(min=0).sqrt()
