"""What a kernel computes, as plain data. Layers with equal kernels share their code.

A kernel is a core, which reads many places of its input for each output, and then a tail of
element-wise operations. Numbers such as weights and scales are never part of it: they are buffers.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from polu_export.compiler.native.precisions import FLOATS, Precision
from polu_export.util.arrays import Array

LANES = 16  # Channels are padded to a multiple of this, which every CPU's vector divides.
LINE = 64  # bytes in a cache line
CACHE = 2**20  # bytes in a core's second-level cache

Shape = tuple[int, int, int]  # channels, height, width
Pair = tuple[int, int]  # along the height, along the width


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Layout:
    shape: Shape
    strides: Shape  # in elements
    dtype: str = "float32"
    distant: bool = False  # whether it is too large to be found in the core's own caches

    @property
    def row_bytes(self) -> int:
        return self.strides[1] * np.dtype(self.dtype).itemsize

    @property
    def is_wide(self) -> bool:
        """Whether channels lie side by side, in whole vectors."""
        return self.strides[0] == 1 and self.strides[2] >= round_up(self.shape[0], LANES)

    def offsets(self, places: Any) -> Any:
        """Of elements that are numbered with channels last."""
        pixel, channel = divmod(places, self.shape[0])
        row, column = divmod(pixel, self.shape[2])
        return channel * self.strides[0] + row * self.strides[1] + column * self.strides[2]


@dataclass(frozen=True)
class Sliding:
    taps: Pair = (1, 1)
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)

    def band(self, rows: range) -> tuple["Sliding", range]:
        """The window for only these rows of its output, and the rows that it then covers."""
        first, last = (
            row * self.strides[0] - self.before[0] for row in (rows.start, rows.stop - 1)
        )
        window = replace(self, before=(max(0, -first), self.before[1]), after=(0, self.after[1]))
        return window, range(first, last + (self.taps[0] - 1) * self.dilations[0] + 1)


Border = tuple[Pair, Pair]  # before and after
NO_BORDER: Border = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Core(ABC):
    """Its docstring lists its buffers, and `define` holds its algorithm and then its schedule."""

    takes_tail: ClassVar[bool] = True
    precision: Precision = field(default=FLOATS, kw_only=True)
    # An operation on each value that it reads, with its second buffer at the output's place.
    first: str | None = field(default=None, kw_only=True)

    @abstractmethod
    def reach(self, source: Shape) -> Border:
        """How far it reads beyond its first input, whose border must then hold zero."""

    def overhang(self, shape: Shape) -> Border:
        """How far it writes beyond its output, which is the border's own value."""
        return NO_BORDER

    def band(self, rows: range) -> tuple["Core", range] | None:
        """The core for only these rows of its output, and the rows of its input that it needs."""
        return None

    @property
    def grain(self) -> int:
        """A band must start at a multiple of so many rows."""
        return 1

    def tables(self, places: Sequence[Array]) -> list[Array]:
        """Its last buffers, from the places that its node lists for its first inputs."""
        return list(places)

    @abstractmethod
    def define(self, sketch: Any) -> None: ...


@dataclass(frozen=True)
class Windowed(Core):
    """A core that slides a window over its first input."""

    window: Sliding

    def reach(self, source: Shape) -> Border:
        return self.window.before, self.window.after

    def band(self, rows: range) -> tuple[Core, range]:
        window, needed = self.window.band(rows)
        return replace(self, window=window), needed


@dataclass(frozen=True)
class Power:
    """How a PoLU is computed."""

    mirrored: bool
    steep: bool  # whether an exponent is so large that the power can leave float32's normal range
    rough: bool  # four digits, and finite inputs only


@dataclass(frozen=True)
class Operation:
    kind: str  # core, load, or a name in `kernels.elementwise`
    operands: tuple[int, ...] = ()  # earlier operations; for load, a buffer
    power: Power | None = None


@dataclass(frozen=True)
class Kernel:
    core: Core
    tail: tuple[Operation, ...]
    inputs: tuple[Layout, ...]  # the core's first
    output: Layout
    rough: bool = False  # whether four digits of an exponential are enough
