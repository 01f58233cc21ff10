"""A loaded model, and what the user can say about it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
from torch import nn

from polu_export.errors import PoluError
from polu_export.models.architecture import MAX_SIDE, Architecture
from polu_ops import Variant

MAX_WEIGHT_BYTES = 2_000_000_000  # One ONNX file holds 2 GiB.
MAX_INPUT_VALUES = 4 * MAX_SIDE**2


@dataclass(frozen=True)
class Hints:
    """What a file may leave open. Each field is a flag of `polu-export`."""

    model: str | None = None
    input_shape: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    classes: Sequence[str] | None = None
    weights: str | None = None
    variant: Variant | None = None


@dataclass(frozen=True)
class Source:
    network: nn.Module | onnx.ModelProto
    shape: tuple[int, ...] | None = None  # of one input
    batch: int | None = None  # set when the network runs at only this batch size
    classes: tuple[str, ...] | None = None
    unit_range: bool = False
    architecture: Architecture | None = None


def limit_weights(shapes: Iterable[Sequence[int]]) -> None:
    size = 4 * sum(math.prod(shape) for shape in shapes)
    if size > MAX_WEIGHT_BYTES:
        raise PoluError(f"the weights take {size / 1e9:.1f} GB, past ONNX's limit of 2 GB")
