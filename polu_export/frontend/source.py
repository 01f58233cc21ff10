"""A loaded model, with what is known of its contract. What is None is not known."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import onnx
from torch import nn

from polu_export.data.class_names import Classes
from polu_export.data.transform import Transform
from polu_export.errors import PoluError
from polu_export.models.architecture import MAX_SIDE, Architecture
from polu_export.package.contract import Contract, Task, Values
from polu_export.package.manifest import Origin

Model = str | os.PathLike[str] | nn.Module
MAX_WEIGHT_BYTES = 2_000_000_000  # One ONNX file holds 2 GiB.
MAX_INPUT_VALUES = 4 * MAX_SIDE**2


@dataclass(frozen=True)
class Source:
    network: nn.Module | onnx.ModelProto
    shape: tuple[int, ...] | None = None  # of one input
    any_size: bool = False  # whether another height and width may be asked for
    batch: int | None = None  # set when the network runs at only this batch size
    unit_range: bool = False  # whether it takes pixels in 0 to 1, or will once `mean` is applied
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    standardizes: bool = False  # whether it applies `mean` and `std` itself
    bgr: bool | None = None  # whether it was made for blue first
    swaps: bool = False  # whether it takes RGB all the same
    transform: Transform | None = None
    classes: Classes | None = None
    task: Task | None = None
    values: Values | None = None
    output_key: str | None = None  # the usual one of several outputs
    architecture: Architecture | None = None
    origin: Origin = field(default_factory=Origin)

    @property
    def needs_swap(self) -> bool:
        """Without a known scale it takes no pictures, and so the same tensors as ever."""
        return bool(self.bgr) and self.unit_range and not self.swaps

    def under(self, contract: Contract) -> "Source":
        """This network, which we wrote with this contract."""
        return replace(
            self,
            shape=contract.shape,
            any_size=contract.dynamic_size and isinstance(self.network, onnx.ModelProto),
            unit_range=contract.unit_range,
            mean=contract.mean,
            std=contract.std,
            standardizes=contract.unit_range,
            bgr=contract.bgr if contract.unit_range else contract.bgr or None,
            swaps=contract.bgr and contract.unit_range,
            transform=contract.transform,
            classes=contract.named_classes,
            task=contract.task,
            values=contract.values,
        )


def is_image(shape: Sequence[int], unit_range: bool = False) -> bool:
    """Two axes alone are a grey picture once they are known to hold pixels."""
    return (len(shape) == 3 and shape[0] in (1, 3)) or (len(shape) == 2 and unit_range)


def limit_weights(shapes: Iterable[Sequence[int]]) -> None:
    size = 4 * sum(math.prod(shape) for shape in shapes)
    if size > MAX_WEIGHT_BYTES:
        raise PoluError(f"the weights take {size / 1e9:.1f} GB, past ONNX's limit of 2 GB")
