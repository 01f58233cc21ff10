"""Sums and maxima that share nothing between channels, or between pixels."""

from dataclasses import dataclass
from typing import Any

import halide as hl

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.kernels.sketch import Block, Sketch, b, c, x, xo, y, yo
from polu_export.compiler.native.kernels.sums import Sum, by_tiles, slide
from polu_export.compiler.native.kernels.tiles import map_tile
from polu_export.compiler.native.specs import NO_BORDER, Border, Core, Shape, Sliding

_LOWEST = -3.4028234e38


@dataclass(frozen=True)
class Depthwise(Core):
    """Each channel by itself. Buffers: the input, and for `weigh` the weights of each tap."""

    window: Sliding
    combine: str  # weigh, add or max

    def reach(self, source: Shape) -> Border:
        return NO_BORDER if self.combine == "max" else (self.window.before, self.window.after)

    def define(self, sketch: Sketch) -> None:
        source, (down, across) = sketch.buffers[0], self.window.taps
        channel = Block(sketch.cpu, map_tile(sketch.cpu, sketch.shape).vectors).channel
        r, (_, height, width) = hl.RDom([(0, across), (0, down)]), source.layout.shape
        row, column = slide(self.window, r.y, r.x)
        value = source.at(channel, row, column)
        if self.combine == "max":  # The nearest pixel is in the window anyway.
            near = hl.clamp(row, 0, height - 1), hl.clamp(column, 0, width - 1)
            value = source.at(channel, *near)
            if self.window.dilations != (1, 1):
                value = hl.select((near[0] == row) & (near[1] == column), value, hl.f32(_LOWEST))
        if self.combine == "weigh":
            value *= sketch.buffers[1].at(channel, 0, r.y * across + r.x)
        _fold(sketch, self.combine, value, [r.x, r.y], [across, down])


@dataclass(frozen=True)
class Across(Core):
    """All channels of each pixel, combined."""

    combine: str  # add or max

    def reach(self, source: Shape) -> Border:
        return NO_BORDER

    def define(self, sketch: Sketch) -> None:
        source = sketch.buffers[0]
        r = hl.RDom([(0, source.layout.shape[0])])
        _fold(sketch, self.combine, source.at(r.x, y, x), [r.x], [source.layout.shape[0]])


def _fold(sketch: Sketch, combine: str, value: Expr, loops: list[Any], lengths: list[int]) -> None:
    total = hl.Func("total")
    total[c, b, x, y] = hl.f32(_LOWEST if combine == "max" else 0)
    so_far = hl.Expr(total[c, b, x, y])
    total[c, b, x, y] = hl.max(so_far, value) if combine == "max" else so_far + value
    by_tiles(sketch, Sum(total, loops, lengths), map_tile(sketch.cpu, sketch.shape, 8), (b, xo, yo))
