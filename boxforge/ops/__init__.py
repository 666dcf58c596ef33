"""The ops that boxforge puts into models."""

from boxforge.ops.decode_nms import DECODE_NMS
from boxforge.ops.schema import DOMAIN, Op

OPS: dict[str, Op] = {op.name: op for op in [DECODE_NMS]}

__all__ = ["DECODE_NMS", "DOMAIN", "OPS", "Op"]
