"""Cores that read one place for each output."""

from dataclasses import dataclass
from itertools import accumulate

import halide as hl

from polu_export.compiler.native.kernels.buffers import Buffer, Expr
from polu_export.compiler.native.kernels.sketch import SHIFT, Block, Sketch, b, c, x, y
from polu_export.compiler.native.kernels.tiles import map_tile
from polu_export.compiler.native.specs import NO_BORDER, Border, Core, Shape


@dataclass(frozen=True)
class Map(Core):
    """A tail alone."""

    def reach(self, source: Shape) -> Border:
        return NO_BORDER

    def read(self, buffers: list[Buffer], channel: Expr) -> Expr:
        return None

    def define(self, sketch: Sketch) -> None:
        out, lanes, (channels, _, width) = sketch.out, sketch.cpu.lanes, sketch.shape
        block = Block(sketch.cpu, map_tile(sketch.cpu, sketch.shape).vectors)
        wide = sketch.kernel.output.is_wide  # Or it has few channels, or the caller's own layout.
        channel, variables = (block.channel, [c, b, x, y]) if wide else (c, [c, x, y])
        sketch.finish(self.read(sketch.buffers, channel), variables, (channel, y, x))
        sketch.place(block if wide else None)
        if wide:
            block.vectorize(out)
        elif width >= lanes:
            out.vectorize(x, lanes, SHIFT)
            out.unroll(c) if channels <= 4 else out.reorder(x, c, y)
        elif channels >= lanes:
            out.vectorize(c, lanes, SHIFT)
        sketch.share(y, 0)


@dataclass(frozen=True)
class Concat(Map):
    axis: int
    sizes: tuple[int, ...]  # one for each buffer

    def read(self, buffers: list[Buffer], channel: Expr) -> Expr:
        along, value = (channel, y, x)[self.axis], None
        for buffer, size, end in zip(buffers, self.sizes, accumulate(self.sizes), strict=False):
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

    def read(self, buffers: list[Buffer], channel: Expr) -> Expr:
        place = buffers[1].broadcast(channel, y, x) + buffers[2].broadcast(channel, y, x)
        return buffers[0].flat[hl.unsafe_promise_clamped(place, 0, 2**29)]
