"""Convolutions by Winograd's transforms, at terms `i` across and `j` down. See `toom_cook`."""

from collections.abc import Callable
from dataclasses import dataclass

import halide as hl

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.kernels.elementwise import quantize
from polu_export.compiler.native.kernels.sketch import (
    LOCAL,
    SHIFT,
    Block,
    Sketch,
    b,
    c,
    lane,
    task,
    vector,
    x,
    xi,
    xo,
    y,
    yi,
    yo,
)
from polu_export.compiler.native.kernels.sums import in_registers, multiply, spare_registers, term
from polu_export.compiler.native.kernels.tiles import Tile, choose_tile
from polu_export.compiler.native.specs import NO_BORDER, Border, Core, Pair, Shape
from polu_export.compiler.toom_cook import transforms
from polu_export.util.arrays import Array

i, j, place = hl.vars("i j place")
_CHUNK = 16  # tiles whose products are held at once


@dataclass(frozen=True)
class Tiling:
    step: int  # the side of a tile of outputs
    taps: int
    tiles: Pair
    before: Pair

    @property
    def side(self) -> int:
        return self.step + self.taps - 1

    def beyond(self, shape: Shape, before: Pair, more: int) -> Border:
        """How far the tiles, and `more` pixels, pass the edges of `shape`."""
        ends = (self.tiles[k] * self.step + more - before[k] - shape[k + 1] for k in (0, 1))
        return before, (next(ends), next(ends))


@dataclass(frozen=True)
class Spectrum(Core):
    """The transform of the input, as [channels, tiles, terms].

    Buffers: the input and, for integers, each term's factor and then the largest code.
    """

    tiling: Tiling
    takes_tail = False

    def reach(self, source: Shape) -> Border:
        return self.tiling.beyond(source, self.tiling.before, self.tiling.taps - 1)

    def define(self, sketch: Sketch) -> None:
        tiling, (source, *factors), block = self.tiling, sketch.buffers, Block(sketch.cpu, 1)
        matrix, half, out = transforms(tiling.step, tiling.taps)[2], hl.Func("half"), sketch.out
        top, left = y * tiling.step - tiling.before[0], x * tiling.step - tiling.before[1]
        half[c, i, j, b, x, y] = _mix(
            matrix, j, lambda n: source.at(block.channel, top + n, left + i)
        )
        value, side = _mix(matrix, i, lambda n: hl.Expr(half[c, n, j, b, x, y])), tiling.side
        if factors:
            factor, largest = (factors[0].flat[at] for at in (j * side + i, side**2))
            value = quantize(value * factor, -largest, largest, sketch.kernel.output.dtype)
        out[c, b, i, j, x, y] = value

        (down, across), (_, by_tile, by_term) = tiling.tiles, sketch.kernel.output.strides
        terms = (i, side, by_term), (j, side, side * by_term)
        sketch.place(block, *terms, (x, across, by_tile), (y, down, across * by_tile))
        out.reorder(c, i, j, b, x, y).vectorize(c).unroll(i).fuse(x, y, task).never_partition_all()
        sketch.share(task, side)
        half.compute_at(out, b).store_in(LOCAL).reorder(c, j, i).vectorize(c).unroll(j)


@dataclass(frozen=True)
class Winograd(Core):
    """Buffers: a spectrum, the weights and, for integers, each term's scale for each channel."""

    tiling: Tiling
    depth: int

    def reach(self, source: Shape) -> Border:
        return NO_BORDER

    def overhang(self, shape: Shape) -> Border:
        return self.tiling.beyond(shape, (0, 0), 0)

    def define(self, sketch: Sketch) -> None:
        (channels, height, width), buffers, out = sketch.shape, sketch.buffers, sketch.out
        step, side, (down, across) = self.tiling.step, self.tiling.side, self.tiling.tiles
        tile = choose_tile(sketch.cpu, (channels, down, across), spare_registers(sketch))
        block, start = Block(sketch.cpu, tile.vectors), buffers[0].place(y * across + x, term)
        summed = multiply(sketch, block, lambda *_: start, (self.depth, 1, 1), side**2)
        terms, half, tiles = hl.funcs("terms half tiles")
        value, matrix = (
            hl.f32(summed.total[c, b, x, y, term]),
            transforms(step, self.tiling.taps)[0],
        )
        scaled = self.precision.pack > 1
        terms[c, b, x, y, term] = value * buffers[2].at(block.channel, 0, term) if scaled else value
        half[c, i, j, b, x, y] = _mix(matrix, j, lambda n: hl.Expr(terms[c, b, x, y, n * side + i]))
        tiles[c, i, j, b, x, y] = _mix(matrix, i, lambda n: hl.Expr(half[c, n, j, b, x, y]))
        top, left, inside = y * step + j, x * step + i, None
        if height % step or width % step:
            inside = (top < height) & (left < width)
            top, left = hl.min(top, height - 1), hl.min(left, width - 1)
        sketch.finish(
            tiles[c, i, j, b, x, y], [c, b, i, j, x, y], (block.channel, top, left), inside
        )

        (_, row, pixel), (rows, columns) = sketch.kernel.output.strides, self._chunk(tile)
        within = (i, step, pixel), (j, step, row)
        sketch.place(block, *within, (x, across, step * pixel), (y, down, step * row))
        block.vectorize(out.tile(x, y, xo, yo, xi, yi, columns, rows, SHIFT))
        out.reorder(c, i, j, xi, yi, xo, yo, b).fuse(xo, yo, place)
        outer = (b, place) if sketch.keeps_weights(self.depth * side**2) else (place, b)
        out.reorder(*outer).fuse(*outer, task).never_partition_all()
        sketch.share(task, self.depth)
        terms.compute_at(out, task).bound_extent(x, columns).bound_extent(y, rows)
        terms.reorder_storage(c, term, x, y, b).tile(
            x, y, xo, yo, xi, yi, tile.columns, tile.rows, SHIFT
        )
        block.vectorize(terms.store_in(LOCAL))
        terms.reorder(c, xi, yi, xo, yo, term, b).unroll(xi).unroll(yi).never_partition_all()
        in_registers(summed, block, tile, terms, xo)
        tiles.compute_at(out, xi).store_in(LOCAL).split(c, vector, lane, block.cpu.lanes)
        sketch.pause(xi, block)
        tiles.reorder(lane, i, j, vector).vectorize(lane).unroll(i)
        half.compute_at(tiles, vector).store_in(LOCAL).reorder(c, j, i).vectorize(c).unroll(j)

    def _chunk(self, tile: Tile) -> list[int]:
        """As many whole register tiles as fit, so that each weight is loaded less often."""
        sizes = [tile.rows, tile.columns]
        for axis in (1, 0):
            repeats, room = (
                -(-self.tiling.tiles[axis] // sizes[axis]),
                _CHUNK // sizes[0] // sizes[1],
            )
            most = max(n for n in range(1, room + 1) if repeats % n == 0)
            sizes[axis] = min(self.tiling.tiles[axis], sizes[axis] * most)
        return sizes


def _mix(matrix: Array, index: Expr, value: Callable[[int], Expr]) -> Expr:
    """Row `index` of the matrix times the values. Rows for +p and -p share their two halves."""
    rows = []
    for row in matrix.round(12):
        halves = []
        for start in (0, 1):
            if taken := [(n, float(row[n])) for n in range(start, len(row), 2) if row[n]]:
                half, lead = value(taken[0][0]), taken[0][1]
                for n, weight in taken[1:]:
                    half = half + value(n) * hl.f32(weight / lead)
                halves.append(half * hl.f32(lead))
        rows.append(sum(halves[1:], halves[0]))
    return hl.mux(index, rows)
