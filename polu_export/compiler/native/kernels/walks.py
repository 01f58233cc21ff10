"""The order in which a kernel visits its output, a tile at a time.

`xo` and `yo` count the tiles, and `xi` and `yi` the pixels within one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import halide as hl

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.kernels.sketch import Block, Sketch, b, c
from polu_export.compiler.native.kernels.tiles import Cpu, Tile, vector_count
from polu_export.compiler.native.specs import Shape, Sliding

xi, yi, xo, yo = hl.vars("xi yi xo yo")
TILED = [c, xi, yi, b, xo, yo]
# In vector operations: so many repay the call that starts them, and last until memory answers.
_TASK, _LEAD = 4096, 2000
_MOST_ASKED = 8192  # bytes at a time. A CPU finds longer runs by itself.


class Input(NamedTuple):
    """How a core reads its first buffer: through a window, so many channels for each block."""

    window: Sliding
    channels: int


@dataclass(frozen=True)
class Walk:
    """A last tile that would pass the edge is moved inwards."""

    cpu: Cpu
    tile: Tile
    shape: Shape  # the output's, or the same with all its pixels in one row

    @property
    def block(self) -> Block:
        return Block(self.cpu, self.tile.vectors)

    @property
    def counts(self) -> dict[str, int]:
        (channels, height, width), tile = self.shape, self.tile
        blocks = vector_count(self.cpu, channels) // tile.vectors
        return {"b": blocks, "yo": -(-height // tile.rows), "xo": -(-width // tile.columns)}

    @property
    def corner(self) -> tuple[Expr, Expr]:
        """The row and column of the tile's first pixel."""
        (_, height, width), tile = self.shape, self.tile
        top = hl.min(yo * tile.rows, height - tile.rows)
        return top, hl.min(xo * tile.columns, width - tile.columns)

    @property
    def row(self) -> Expr:
        return self.corner[0] + yi

    @property
    def column(self) -> Expr:
        return self.corner[1] + xi

    @property
    def turn(self) -> tuple[Expr, int]:
        """This tile's number within its block, and how many there are."""
        return yo * self.counts["xo"] + xo, self.counts["yo"] * self.counts["xo"]

    def slide(self, window: Sliding, dy: Expr, dx: Expr) -> list[Expr]:
        return [
            at * window.strides[axis] + tap * window.dilations[axis] - window.before[axis]
            for axis, (at, tap) in enumerate([(self.row, dy), (self.column, dx)])
        ]

    def store(
        self,
        sketch: Sketch,
        core: Expr,
        order: Sequence[Any],
        work: float,
        unrolled: bool = False,
        read: Input | None = None,
    ) -> Any:
        """Define the output, and give the loop over its tiles. Each vector takes so much `work`.

        `order` holds `xo`, `yo` and `b`, from the innermost out.
        """
        tile, block, counts, width = self.tile, self.block, self.counts, sketch.shape[2]
        pixel = self.row, self.column
        if self.shape != sketch.shape:
            pixel = self.column // width, self.column % width
        value, place = sketch.tail(core, TILED, (block.channel, *pixel)), hl.Func("place")
        names = [variable.name() for variable in order]
        cost = tile.vectors * tile.rows * tile.columns * (work + 4 * len(sketch.kernel.tail))
        lead = math.ceil(_LEAD / cost / (counts["b"] if names[0] == "b" else 1))
        place[TILED] = block.channel + sketch.result.place(*pixel) + self._ask(sketch, lead, read)

        sizes = (block.size, tile.columns, tile.rows, *(counts[name] for name in names))
        r, each, task = hl.RDom([(0, n) for n in sizes]), hl.RVar("each"), hl.RVar("task")
        at = [r[0], r[1], r[2], *(r[3 + names.index(name)] for name in ("b", "xo", "yo"))]
        stage = sketch.scatter(place, value, at).fuse(r[3], r[4], task).fuse(task, r[5], task)
        grains = range(1, max(1, int(_TASK / cost)) + 1)
        stage.split(task, task, each, max(n for n in grains if math.prod(sizes[3:]) % n == 0))
        if unrolled:
            stage.unroll(r[1]).unroll(r[2])
        sketch.share(stage, task, work)
        sketch.fetch(stage, each, [*sketch.distant(), *sketch.buffers[: bool(read)]])
        sketch.pause(each, block)
        return each

    def _ask(self, sketch: Sketch, lead: int, read: Input | None) -> Expr:
        """For what is distant of the tile that comes so many later along the row."""
        tile, size, source = self.tile, self.block.size, sketch.buffers[0]
        row, column, zeros = self.corner[0], self.corner[1] + lead * tile.columns, []
        for buffer in sketch.distant():
            first = buffer.place(row, column)
            if self.shape != sketch.shape:
                first = buffer.numbered(column, sketch.shape[2])
            zeros.append(buffer.ask(first + b * size, size, tile.columns, tile.rows))
        if read and source.layout.distant and source.layout.is_wide:
            # The rows that this tile is the first to read.
            window, (down, across) = read.window, read.window.strides
            rows, columns = tile.rows * down - max(0, down - window.taps[0]), tile.columns * across
            reach = (window.taps[0] - 1) * window.dilations[0] - window.before[0]
            first = source.place((row + tile.rows - 1) * down + reach - rows + 1, column * across)
            if read.channels * source.item * columns * rows <= _MOST_ASKED:
                zeros.append(source.ask(first + b * read.channels, read.channels, columns, rows))
        return sum(zeros)
