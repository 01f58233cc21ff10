"""How the gate sees into a compiled program, which runs the very code that serves."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import msgspec
import numpy as np

from polu_export.graph.layers import Layer
from polu_export.package.contract import Contract
from polu_export.util.arrays import Array, Floats, per_channel


class Probe(NamedTuple):
    """The first arguments of every kernel. By default they change nothing."""

    keep: int = 0xFFFFFFFF  # An exact PoLU takes (bits & keep) | force as its input.
    force: int = 0
    span: int = 0x7F7FFFFF  # It treats so many floats below zero as negative.
    early: int = 0  # If set, its result is stored without the operations that follow it.


# What a step leaves in its result: what it always does, or the input or the output of its PoLU.
Mode = Literal["run", "before", "after"]
PROBES = {"run": Probe(), "before": Probe(span=0, early=1), "after": Probe(early=1)}


class Traced(msgspec.Struct, frozen=True, array_like=True):
    """Where a layer lies in the workspace after a step. A layer within a step has no entry."""

    step: int
    mode: Mode
    rank: int
    offset: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    dtype: str
    scale: float | tuple[float, ...]  # for all channels, or for each
    zero: int
    # The layer as a view of those values with channels last: its shape, its first place, and the
    # sizes and strides that list the others. Without one, it is they, with channels first.
    view: tuple[tuple[int, ...], int, tuple[tuple[int, int], ...]] | None = None
    # If it is computed a few rows at a time: the step, the offset and the rows of each band.
    bands: tuple[tuple[int, int, int], ...] = ()

    @property
    def parts(self) -> dict[int, tuple[int, int]]:
        """For each step that computes some of it, the offset and the rows."""
        bands = self.bands or [(self.step, self.offset, self.shape[1])]
        return {step: (offset, rows) for step, offset, rows in bands}

    def read(self, workspace: Array, step: int) -> Array:
        (offset, rows), (channels, _, width) = self.parts[step], self.shape
        strides = np.multiply(self.strides, np.dtype(self.dtype).itemsize).tolist()
        return np.ndarray((channels, rows, width), self.dtype, workspace, offset, strides).copy("K")

    def joined(self, parts: Sequence[Array]) -> Floats:
        """The layer, from what was read of it."""
        values = np.concatenate(parts, 1).astype(np.float32, copy=False)
        if self.dtype != "float32":
            values = (values - self.zero) * per_channel(np.array(self.scale, "f"), 4)
        if self.view is None:
            return values.reshape(self.shape[0], *self.shape[1:][4 - self.rank :])[None]
        (dims, first, axes), flat = self.view, values.transpose(1, 2, 0).flatten()
        sizes, steps = zip(*axes, strict=True)
        return np.ndarray(sizes, np.float32, flat, 4 * first, [4 * s for s in steps]).reshape(dims)


class Stage(msgspec.Struct, frozen=True, array_like=True):
    name: str
    core: str
    dtype: str
    multiplications: int


class Description(msgspec.Struct, frozen=True):
    contract: Contract
    layers: list[Layer]
    traced: dict[str, Traced]
    probed: dict[str, str]  # each PoLU's output, and the layer that feeds it
    stages: list[Stage]
    workspace: int  # bytes
    classifies: bool = False  # whether it has `polu_classify`, and can be given pictures


@runtime_checkable
class Traceable(Protocol):
    @property
    def description(self) -> Description: ...

    def trace(
        self, x: Array, names: Sequence[str], forced: float | None = None
    ) -> dict[str, Floats]:
        """These layers. Each PoLU among them is given `forced`, if set, in place of its input."""

    def __call__(self, batch: Array) -> Floats: ...

    def preprocess(self, picture: Array) -> Array:
        """One input, from RGB bytes of [height, width, 3]."""

    def classify(self, picture: Array) -> Floats: ...
