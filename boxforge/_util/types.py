"""Type names that many parts share."""

from collections.abc import Mapping

import numpy as np

#: Tensors by name: a model's feeds, its outputs, or those in between.
Arrays = Mapping[str, np.ndarray]
