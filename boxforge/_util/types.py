"""Type names that many parts share."""

from collections.abc import Mapping

import numpy as np

#: Tensors by name: a model's feeds, its outputs, or those in between.
Arrays = Mapping[str, np.ndarray]
#: The same, where the receiver owns them.
Tensors = dict[str, np.ndarray]
#: A heading and its lines, as a command prints them.
Section = tuple[str, list[str]]
