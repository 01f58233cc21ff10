"""Convolutions and dense layers, the direct way."""

import math
from dataclasses import dataclass

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.kernels.sketch import Block, Sketch, b, xo, yo
from polu_export.compiler.native.kernels.sums import by_tiles, multiply, slide, spare_registers
from polu_export.compiler.native.kernels.tiles import choose_tile
from polu_export.compiler.native.specs import Border, Core, Shape, Sliding


@dataclass(frozen=True)
class Product(Core):
    """Buffers: the input, and the weights as `weights.pack` orders them."""

    window: Sliding  # Its taps may be fewer than the layer's, where one run covers a row of them.
    depth: int  # how many adjacent elements each tap multiplies
    groups: int = 1

    def reach(self, source: Shape) -> Border:
        return self.window.before, self.window.after

    def define(self, sketch: Sketch) -> None:
        tile = choose_tile(sketch.cpu, sketch.shape, spare_registers(sketch), self.groups)
        source, block = sketch.buffers[0], Block(sketch.cpu, tile.vectors)
        group = b // (sketch.shape[0] // self.groups // block.size) if self.groups > 1 else 0

        def start(dy: Expr, dx: Expr) -> Expr:
            first = group * (source.layout.shape[0] // self.groups)
            return source.place(*slide(self.window, dy, dx)) + first

        summed = multiply(sketch, block, start, (self.depth, *self.window.taps))
        cached = sketch.keeps_weights(self.depth * math.prod(self.window.taps))
        by_tiles(sketch, summed, tile, (xo, b, yo) if cached else (xo, yo, b))
