"""Convolutions by Winograd's transforms, at terms `i` across and `j` down. See `toom_cook`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import halide as hl

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.kernels.elementwise import to_codes
from polu_export.compiler.native.kernels.sketch import (
    LOCAL,
    Block,
    Sketch,
    b,
    c,
    lane,
    task,
    vector,
    x,
    y,
)
from polu_export.compiler.native.kernels.sums import in_registers, multiply, spare_registers, term
from polu_export.compiler.native.kernels.tiles import choose_tile, vector_count
from polu_export.compiler.native.kernels.walks import TILED, xi, xo, yi, yo
from polu_export.compiler.native.specs import NO_BORDER, Border, Core, Pair, Shape, Sliding
from polu_export.compiler.toom_cook import transforms
from polu_export.util.arrays import Array

i, j = hl.vars("i j")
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

    Buffers: the input and, for integers, each term's factor and then the largest code. A third
    holds a unit, if the input is to be divided by one.
    """

    tiling: Tiling
    takes_tail = False

    def reach(self, source: Shape) -> Border:
        return self.tiling.beyond(source, self.tiling.before, self.tiling.taps - 1)

    @property
    def grain(self) -> int:
        return self.tiling.tiles[1]

    def band(self, rows: range) -> tuple[Core, range]:
        tiling = self.tiling
        some = range(rows.start // self.grain, -(-rows.stop // self.grain))
        window, needed = Sliding((tiling.side, 1), (tiling.step, 1), before=tiling.before).band(
            some
        )
        return replace(
            self, tiling=replace(tiling, tiles=(len(some), self.grain), before=window.before)
        ), needed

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
            factor = factor * (1 / factors[1].flat[0]) if factors[1:] else factor
            value = to_codes(
                hl.clamp(value * factor, -largest, largest), sketch.kernel.output.dtype
            )
        result, span, zeros = sketch.result, block.size * side**2, []
        if result.layout.distant:  # The next tile, and the pixels that only it reads.
            zeros.append(result.ask(result.place(y * tiling.tiles[1] + x + 1, 0) + b * span, span))
        if source.layout.distant and source.layout.is_wide:
            corner = source.place(top + tiling.taps - 1, left + side) + b * block.size
            zeros.append(source.ask(corner, block.size, tiling.step, tiling.step))
        value += hl.cast(value.type(), sum(zeros))
        out[c, b, i, j, x, y] = value

        (down, across), (_, by_tile, by_term) = tiling.tiles, sketch.kernel.output.strides
        terms = (i, side, by_term), (j, side, side * by_term)
        sketch.place(block, *terms, (x, across, by_tile), (y, down, across * by_tile))
        out.reorder(c, i, j, b, x, y).vectorize(c).unroll(i).fuse(x, y, task).never_partition_all()
        sketch.share(out, task, side)
        sketch.fetch(out, b, [source, result])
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

    @property
    def grain(self) -> int:
        return self.tiling.step

    def band(self, rows: range) -> tuple[Core, range]:
        first, end, across = (
            rows.start // self.grain,
            -(-rows.stop // self.grain),
            self.tiling.tiles[1],
        )
        tiling = replace(self.tiling, tiles=(end - first, across))
        return replace(self, tiling=tiling), range(first * across, end * across)

    def define(self, sketch: Sketch) -> None:
        (channels, height, width), buffers, out = sketch.shape, sketch.buffers, sketch.out
        step, side, (down, across) = self.tiling.step, self.tiling.side, self.tiling.tiles
        count, layout = down * across, sketch.kernel.output
        tile = choose_tile(sketch.cpu, (channels, 1, count), spare_registers(sketch))
        # Chunk `yo` has so many register tiles `xo`, which take turns with each term's weights.
        turns = -(-count // tile.columns)
        fitting = range(1, max(1, min(_CHUNK, count) // tile.columns) + 1)
        turns = max(n for n in fitting if turns % n == 0)
        size, block = turns * tile.columns, Block(sketch.cpu, tile.vectors)
        number = hl.min(yo * size, count - size) + xo * tile.columns + xi
        stays = sketch.keeps_weights(self.depth * side**2, 1.25)
        start, turn = buffers[0].place(number, term), None if stays else (xo, turns)
        summed = multiply(sketch, block, lambda *_: start, (self.depth, 1, 1), side**2, turn)

        terms, half, tiles, place = hl.funcs("terms half tiles place")
        value, matrix = hl.f32(summed.total[[*TILED, term]]), transforms(step, self.tiling.taps)[0]
        if self.precision.pack > 1:
            value *= buffers[2].at(block.channel, 0, term)
        # While the terms are summed, memory is asked for the outputs, a tile with each.
        soon = hl.min(yo * size, count - size) + term * size // side**2
        asked = sketch.distant()
        zeros = [
            x.ask(x.numbered(soon, across, step) + b * block.size, block.size, step, step)
            for x in asked
        ]
        which, inside = [xi, xo, yi, b, yo], None
        terms[[c, term, *which]] = value + hl.f32(sum(zeros))
        half[[c, i, j, *which]] = _mix(
            matrix, j, lambda n: hl.Expr(terms[[c, n * side + i, *which]])
        )
        tiles[[c, i, j, *which]] = _mix(matrix, i, lambda n: hl.Expr(half[[c, n, j, *which]]))
        top, left, each = number // across * step + j, number % across * step + i, [c, i, j, *which]
        place[each] = block.channel + top * layout.strides[1] + left * layout.strides[2]
        if height % step or width % step:
            inside = (top < height) & (left < width)
            top, left = hl.min(top, height - 1), hl.min(left, width - 1)
        result = sketch.tail(tiles[each], each, (block.channel, top, left), inside)

        chunks, blocks = -(-count // size), vector_count(sketch.cpu, channels) // tile.vectors
        outer = (blocks, chunks) if stays else (chunks, blocks)
        r = hl.RDom([(0, n) for n in (block.size, step, step, tile.columns, turns, *outer)])
        at = [*(r[n] for n in range(5)), 0, *((r[5], r[6]) if stays else (r[6], r[5]))]
        chunk = hl.RVar("chunk")
        sketch.share(sketch.scatter(place, result, at).fuse(r[5], r[6], chunk), chunk, self.depth)
        block.vectorize(terms.compute_at(out, chunk).store_in(LOCAL))
        terms.reorder(c, xi, yi, xo, term).unroll(xi)
        sketch.fetch(terms, term, asked)
        in_registers(summed, block, tile, terms, xo)
        tiles.compute_at(out, r[3]).store_in(LOCAL).split(c, vector, lane, block.cpu.lanes)
        sketch.pause(r[3], block)
        tiles.reorder(lane, i, j, vector).vectorize(lane).unroll(i)
        half.compute_at(tiles, vector).store_in(LOCAL).reorder(c, j, i).vectorize(c).unroll(j)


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
