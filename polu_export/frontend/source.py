"""A loaded model: its network, what is known of its contract, and where it came from."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from polu_export.errors import PoluError
from polu_export.frontend.facts import Facts
from polu_export.frontend.networks import Network
from polu_export.models.architecture import MAX_SIDE
from polu_export.package.contract import Contract
from polu_export.package.manifest import Origin

Model = str | os.PathLike[str] | nn.Module
MAX_WEIGHT_BYTES = 2_000_000_000  # One ONNX file holds 2 GiB.
MAX_INPUT_VALUES = 4 * MAX_SIDE**2


@dataclass(frozen=True)
class Source:
    network: Network
    facts: Facts = field(default_factory=Facts)
    origin: Origin = field(default_factory=Origin)

    def knowing(self, **facts: Any) -> "Source":
        return replace(self, facts=replace(self.facts, **facts))

    def under(self, contract: Contract, any_size: bool = False) -> "Source":
        """This network, which we wrote with this contract."""
        scaled = contract.unit_range
        network = replace(
            self.network, any_size=any_size, standardizes=scaled, swaps=contract.bgr and scaled
        )
        same = ("shape", "unit_range", "mean", "std", "transform", "task", "values")
        return replace(self, network=network).knowing(
            bgr=contract.bgr if scaled else contract.bgr or None,
            classes=contract.named_classes,
            **{name: getattr(contract, name) for name in same},
        )


def limit_weights(shapes: Iterable[Sequence[int]]) -> None:
    size = 4 * sum(math.prod(shape) for shape in shapes)
    if size > MAX_WEIGHT_BYTES:
        raise PoluError(f"the weights take {size / 1e9:.1f} GB, past ONNX's limit of 2 GB")
