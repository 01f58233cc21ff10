"""Sums and maxima over a window, for each channel by itself."""

from dataclasses import dataclass, replace

import halide as hl

from polu_export.compiler.native.kernels.elementwise import LOWEST, OPERATIONS
from polu_export.compiler.native.kernels.sketch import Sketch, b
from polu_export.compiler.native.kernels.sums import Sum, by_tiles, fold
from polu_export.compiler.native.kernels.tiles import map_tile, window_tile
from polu_export.compiler.native.kernels.walks import TILED, Input, Walk, xo, yo
from polu_export.compiler.native.specs import NO_BORDER, Border, Shape, Windowed

_WIDEST_SLIDE = 7


@dataclass(frozen=True)
class Depthwise(Windowed):
    """Buffers: the input, and then the weights of each tap or the operand of `first`."""

    combine: str  # weigh, add, squares or max

    def reach(self, source: Shape) -> Border:
        return NO_BORDER if self.combine == "max" else super().reach(source)

    def define(self, sketch: Sketch) -> None:
        source, (down, across), cpu = sketch.buffers[0], self.window.taps, sketch.cpu
        slides = self.window.strides[1] < across <= _WIDEST_SLIDE and sketch.shape[2] > 1
        tile = window_tile(cpu, sketch.shape) if slides else map_tile(cpu, sketch.shape, 8)
        walk, r = Walk(cpu, tile, sketch.shape), hl.RDom([(0, across), (0, down)])
        (row, column), channel = walk.slide(self.window, r.y, r.x), walk.block.channel
        value, (_, height, width) = source.at(channel, row, column), source.layout.shape
        if self.combine == "max":  # The nearest pixel is in the window anyway.
            near = hl.clamp(row, 0, height - 1), hl.clamp(column, 0, width - 1)
            value, total = source.at(channel, *near), hl.Func("total")
            if self.window.dilations != (1, 1):
                value = hl.select((near[0] == row) & (near[1] == column), value, hl.f32(LOWEST))
            total[TILED] = hl.f32(LOWEST)
            total[TILED] = hl.max(hl.Expr(total[TILED]), value)
            summed = Sum(total, [r.x, r.y], [across, down])
        else:
            if self.first:
                operand = sketch.buffers[1].broadcast(channel, walk.row, walk.column)
                value = OPERATIONS[self.first](value, operand)
            if self.combine == "weigh":
                value *= sketch.buffers[1].at(channel, 0, r.y * across + r.x)
            value = value * value if self.combine == "squares" else value
            summed = replace(fold(value, [r.x, r.y], [across, down]), slides=slides)
        by_tiles(sketch, summed, walk, (b, xo, yo), Input(self.window, walk.block.size))
