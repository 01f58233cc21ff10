"""Cores that read one place for each output."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import halide as hl

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.kernels.sketch import SHIFT, Block, Sketch, b, c, x, y
from polu_export.compiler.native.kernels.tiles import map_tile
from polu_export.compiler.native.specs import NO_BORDER, Border, Core, Shape
from polu_export.util.arrays import Array


@dataclass(frozen=True)
class Map(Core):
    """A tail alone."""

    def reach(self, source: Shape) -> Border:
        return NO_BORDER

    def read(self, sketch: Sketch, channel: Expr) -> Expr:
        return None

    def define(self, sketch: Sketch) -> None:
        out, lanes, (channels, _, width) = sketch.out, sketch.cpu.lanes, sketch.shape
        block = Block(sketch.cpu, map_tile(sketch.cpu, sketch.shape).vectors)
        wide = sketch.kernel.output.is_wide  # Or it has few channels, or the caller's own layout.
        channel, variables = (block.channel, [c, b, x, y]) if wide else (c, [c, x, y])
        core = self.read(sketch, channel)
        out[variables] = sketch.tail(core, variables, (channel, y, x))[variables]
        sketch.place(block if wide else None)
        if wide:
            block.vectorize(out)
        elif width >= lanes:
            out.vectorize(x, lanes, SHIFT)
            out.unroll(c) if channels <= 4 else out.reorder(x, c, y)
        elif channels >= lanes:
            out.vectorize(c, lanes, SHIFT)
        sketch.share(out, y, 0)


@dataclass(frozen=True)
class Concat(Map):
    axis: int
    sizes: tuple[int, ...]  # one for each buffer

    def read(self, sketch: Sketch, channel: Expr) -> Expr:
        along, value = (channel, y, x)[self.axis], None
        for buffer, size, end in zip(
            sketch.buffers, self.sizes, accumulate(self.sizes), strict=False
        ):
            at = [channel, y, x]
            # Lanes of other parts read harmlessly beside this one.
            at[self.axis] = along - (end - size)
            if self.axis:
                at[self.axis] = hl.clamp(at[self.axis], 0, size - 1)
            part = buffer.broadcast(*at)
            value = part if value is None else hl.select(along >= end - size, part, value)
        return value


@dataclass(frozen=True)
class Gather(Map):
    """Buffers: the input, and two tables whose sum is the place to read."""

    in_runs: bool  # whether each vector of channels lies side by side in the input

    def read(self, sketch: Sketch, channel: Expr) -> Expr:
        (source, by_pixel, rest), lanes = sketch.buffers[:3], sketch.cpu.lanes
        within = c % lanes if self.in_runs and sketch.kernel.output.is_wide else 0
        place = by_pixel.broadcast(0, y, x) + rest.broadcast(channel - within, y, x)
        return source.flat[hl.unsafe_promise_clamped(place, 0, 2**29) + within]

    def tables(self, places: Sequence[Array]) -> list[Array]:
        """Most movements treat each pixel alike, and then need no table of the tensor's size."""
        by_pixel = places[0][:1] - places[0][:1, :1, :1]
        rest = places[0] - by_pixel
        return [by_pixel, rest[:, :1, :1] if (rest == rest[:, :1, :1]).all() else rest]
