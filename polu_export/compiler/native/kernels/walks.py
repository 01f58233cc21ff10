"""The order in which a kernel visits its output, a tile at a time.

`xo` and `yo` count the tiles, and `xi` and `yi` the pixels within one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import halide as hl

from polu_export.compiler.native.kernels.buffers import Buffer, Expr
from polu_export.compiler.native.kernels.sketch import Block, Sketch, b, c
from polu_export.compiler.native.kernels.tiles import Cpu, Tile, vector_count
from polu_export.compiler.native.specs import Shape, Sliding

xi, yi, xo, yo = hl.vars("xi yi xo yo")
TILED = [c, xi, yi, b, xo, yo]
_LEAD = int(
    __import__("os").environ.get("LD", 2000)
)  # vector operations, which take as long as memory does to answer
_MOST_ASKED = int(__import__("os").environ.get("MA", 8192))
_TASK = 4096  # vector operations, which repay the call that starts them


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

    def corner(self, lead: int = 0) -> tuple[Expr, Expr]:
        """The row and column of the tile's first pixel, or of one that is `lead` further on."""
        (_, height, width), tile = self.shape, self.tile
        top = hl.min(yo * tile.rows, height - tile.rows)
        return top, hl.min(xo * tile.columns, width - tile.columns) + lead

    @property
    def row(self) -> Expr:
        return self.corner()[0] + yi

    @property
    def column(self) -> Expr:
        return self.corner()[1] + xi

    def pixel(self, shape: Shape, lead: int | None = None) -> tuple[Expr, Expr]:
        """In an output of this shape: the present one or, with a `lead`, the `corner`."""
        row, column = (self.row, self.column) if lead is None else self.corner(lead)
        return (row, column) if shape == self.shape else (column // shape[2], column % shape[2])

    @property
    def turn(self) -> tuple[Expr, int]:
        """This tile's number within its block, and how many there are."""
        return yo * self.counts["xo"] + xo, self.counts["yo"] * self.counts["xo"]

    def slide(self, window: Sliding, dy: Expr, dx: Expr) -> list[Expr]:
        return [
            at * window.strides[axis] + tap * window.dilations[axis] - window.before[axis]
            for axis, (at, tap) in enumerate([(self.row, dy), (self.column, dx)])
        ]

    def ask_window(
        self, source: Buffer, window: Sliding, row: Expr, column: Expr, first: Expr, run: int
    ) -> Expr:
        """For the rows that the tile at this corner is the first to read."""
        (down, across), (taps, _) = window.strides, window.taps
        rows = self.tile.rows * down - max(0, down - taps)
        last = (
            (row + self.tile.rows - 1) * down + (taps - 1) * window.dilations[0] - window.before[0]
        )
        place = source.place(last - rows + 1, column * across) + first
        if (
            run * source.item * self.tile.columns * across * rows > _MOST_ASKED
            or not source.layout.is_wide
        ):
            return 0
        return source.ask(place, run, self.tile.columns * across, rows)

    def store(
        self,
        sketch: Sketch,
        core: Expr,
        order: Sequence[Any],
        work: float,
        direct: bool = False,
        ask: Any = None,
    ) -> Any:
        """Define the output, and give the loop over its tiles. Each vector takes so much `work`."""
        tile, block, layout = self.tile, self.block, sketch.kernel.output
        at = block.channel, *self.pixel(layout.shape)
        value, place = sketch.tail(core, TILED, at), hl.Func("place")
        size, names = (
            tile.vectors * tile.rows * tile.columns,
            [variable.name() for variable in order],
        )
        # Memory is asked for the tile that comes so many later along the row.
        cost = (
            size
            * (work + 4 * len(sketch.kernel.tail))
            * (self.counts["b"] if names[0] == "b" else 1)
        )
        lead = math.ceil(_LEAD / cost) * tile.columns
        first = self.pixel(layout.shape, lead)
        asked = [sketch.result, *(x for x in sketch.loaded if x.layout.shape == layout.shape)]
        asked = [buffer for buffer in asked if buffer.layout.distant and buffer.layout.is_wide]
        zeros = [
            x.ask(x.place(*first) + b * block.size, block.size, tile.columns, tile.rows)
            for x in asked
        ]
        if ask and sketch.buffers[0].layout.distant:
            asked, zeros = [*asked, sketch.buffers[0]], [*zeros, ask(*self.corner(lead))]
        place[TILED] = block.channel + sketch.result.place(*at[1:]) + sum(zeros)

        tiles = math.prod(self.counts.values())
        most = max(1, int(_TASK / size / (work + 4 * len(sketch.kernel.tail))))
        grain = max(n for n in range(1, most + 1) if tiles % n == 0)
        sizes = (block.size, tile.columns, tile.rows, *(self.counts[name] for name in names))
        r, each, task = hl.RDom([(0, n) for n in sizes]), hl.RVar("each"), hl.RVar("task")
        at = [r[0], r[1], r[2], *(r[3 + names.index(name)] for name in ("b", "xo", "yo"))]
        stage = sketch.scatter(place, value, at).fuse(r[3], r[4], task).fuse(task, r[5], task)
        stage.split(task, task, each, grain)
        if direct:
            stage.unroll(r[1]).unroll(r[2])
        sketch.share(stage, task, work)
        sketch.fetch(stage, each, asked)
        sketch.pause(each, block)
        return each
