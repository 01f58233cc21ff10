"""What the rest of the frontend asks of a network, whether it is torch's or ONNX's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from polu_export.frontend.facts import Facts
from polu_export.frontend.passes import Canonical
from polu_export.models.architecture import Architecture
from polu_export.parity.reference import LayerReference, SourceGraph
from polu_export.runtime.backends import CPU
from polu_export.runtime.backends.onnx import Level
from polu_export.runtime.engine import AnyBatch, Engine
from polu_export.util.arrays import Runner


class Graph(NamedTuple):
    canonical: Canonical
    layers: LayerReference
    plain: SourceGraph
    batch: int | None  # the only batch size that `layers` takes


@dataclass(frozen=True, kw_only=True)
class Network(ABC):
    name: ClassVar[str]
    batch: int | None = None  # set when it runs at only this batch size
    any_size: bool = False  # whether another height and width may be asked for
    standardizes: bool = False  # whether it applies its mean and deviation itself
    swaps: bool = False  # whether it takes RGB, though it was made for blue first

    @property
    def architecture(self) -> Architecture | None:
        return None

    @property
    def quantized(self) -> bool:
        return False

    def takes(self, asked: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that a user's `--input-shape` stands for."""
        return asked

    def needs_swap(self, facts: Facts) -> bool:
        """Without a known scale it takes no pictures, and so the same tensors as ever."""
        return bool(facts.bgr) and facts.unit_range and not self.swaps

    def engine(
        self, threads: int | None = None, provider: str = CPU, level: Level = "none"
    ) -> Engine:
        """Takes any batch size, even if the network does not."""
        return Engine(
            lambda count: AnyBatch(self.runner(count, provider, level), self.batch),
            threads,
            chunk=16,
            own_threads=True,
        )

    @abstractmethod
    def runner(self, threads: int, provider: str, level: Level) -> Runner: ...

    @abstractmethod
    def adapted(self, facts: Facts) -> tuple[Self, bool]:
        """With preprocessing in front and one output behind, and whether that output is real."""

    @abstractmethod
    def graph(self, shape: tuple[int, ...], dynamic_size: bool) -> Graph: ...
