"""Convolutions and dense layers, the direct way."""

import math
from dataclasses import dataclass

import halide as hl

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.kernels.sketch import Sketch, b
from polu_export.compiler.native.kernels.sums import by_tiles, multiply, spare_registers
from polu_export.compiler.native.kernels.tiles import choose_tile
from polu_export.compiler.native.kernels.walks import Input, Walk, xo, yo
from polu_export.compiler.native.specs import Pair, Sliding, Windowed

_MANY_PIXELS = 1000


@dataclass(frozen=True)
class Product(Windowed):
    """Buffers: the input, and the weights as `weights.pack` orders them.

    The window's taps may be fewer than the layer's, where one run covers a row of them.
    """

    depth: int  # how many adjacent elements each tap multiplies
    group: Pair | None = None  # the outputs and inputs of each, as `weights.merge_groups` has them

    def define(self, sketch: Sketch) -> None:
        source, (channels, height, width) = sketch.buffers[0], sketch.shape
        strides, terms = source.layout.strides, self.depth * math.prod(self.window.taps)
        flat = (
            self.window == Sliding()
            and source.layout.shape[2] == width
            and strides[1] == width * strides[2]
        )
        shape = (channels, 1, height * width) if flat else sketch.shape
        tile = choose_tile(sketch.cpu, shape, spare_registers(sketch), self.group and self.group[0])
        walk = Walk(sketch.cpu, tile, shape)
        outputs, inputs = self.group or (channels, source.layout.shape[0])
        first = hl.min(b * walk.block.size // outputs * inputs, source.layout.shape[0] - inputs)

        def start(dy: Expr, dx: Expr) -> Expr:
            return source.place(*walk.slide(self.window, dy, dx)) + (first if self.group else 0)

        # Few weights are read again for each tile of pixels, which then pass through in order.
        # Many are read once, a block at a time.
        stays = sketch.keeps_weights(terms, min(1, height * width / _MANY_PIXELS))
        turn = None if stays or height * width == 1 else walk.turn
        summed = multiply(sketch, walk.block, start, (self.depth, *self.window.taps), turn=turn)
        read = Input(self.window, -(-source.layout.shape[0] // walk.counts["b"]))
        by_tiles(sketch, summed, walk, *(((b, xo, yo), read) if stays else ((xo, yo, b), None)))
