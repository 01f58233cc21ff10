"""Names for the arrays that pass between steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]
# Any runtime, reduced to a batch in and its logits out.
Runner = Callable[[Array], Floats]

INPUT, OUTPUT = "input", "logits"


def per_channel(values: Any, rank: int) -> Array:
    """Shape `values` to broadcast along axis 1 of a tensor of this rank."""
    return np.reshape(values, [-1] + [1] * (rank - 2))
