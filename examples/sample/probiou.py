"""ProbIoU: one minus the Hellinger distance between two boxes seen as Gaussians."""

from torch import Tensor

EPSILON = 1e-7


def _covariance(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the xx, yy and xy entries of R diag(w^2, h^2) R^T / 12."""
    width, height, angle = boxes[..., 2], boxes[..., 3], boxes[..., 4]
    along, across = width * width / 12, height * height / 12
    cos, sin = angle.cos(), angle.sin()
    excess = along - across
    return across + excess * cos * cos, across + excess * sin * sin, excess * cos * sin


def probiou(first: Tensor, second: Tensor) -> Tensor:
    """Broadcast [..., 5] boxes (cx, cy, w, h, radians) against each other."""
    xx, yy, xy = ((a + b) / 2 for a, b in zip(_covariance(first), _covariance(second), strict=True))
    determinant = (xx * yy - xy * xy).clamp(min=EPSILON)
    dx, dy = first[..., 0] - second[..., 0], first[..., 1] - second[..., 1]
    mahalanobis_squared = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / determinant

    # Rotation keeps a determinant, so each box's own sqrt(det) is simply w * h / 12.
    spread = (first[..., 2] * first[..., 3] / 12) * (second[..., 2] * second[..., 3] / 12)
    bhattacharyya_coefficient = (spread / determinant).sqrt() * (-mahalanobis_squared / 8).exp()
    return 1 - (1 - bhattacharyya_coefficient).clamp(min=EPSILON).sqrt()
