"""Products of two computed values: by themselves, and with a softmax between two of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import halide as hl

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.kernels.curves import exp2
from polu_export.compiler.native.kernels.elementwise import LOWEST
from polu_export.compiler.native.kernels.sketch import LOCAL, SHIFT, Block, Sketch, b, c
from polu_export.compiler.native.kernels.sums import by_tiles, fold, held, in_registers
from polu_export.compiler.native.kernels.tiles import choose_tile
from polu_export.compiler.native.kernels.walks import Walk, xi, xo, yi, yo
from polu_export.compiler.native.specs import LANES, NO_BORDER, Border, Core, Shape

key, part, queries, head = hl.vars("key part queries head")
MOST_KEYS = 4096  # Their scores are held on the stack.
_PARTS = 4  # of a sum over the keys, to overlap their latencies


@dataclass(frozen=True)
class Matrices(Core):
    """One product for each row. Buffers: [depth, rows, width], and [channels, rows, depth]."""

    def reach(self, source: Shape) -> Border:
        return NO_BORDER

    def define(self, sketch: Sketch) -> None:
        (left, right, *_), (channels, _, width) = sketch.buffers, sketch.shape
        walk = Walk(sketch.cpu, choose_tile(sketch.cpu, (channels, 1, width)), sketch.shape)
        r = hl.RDom([(0, depth := left.layout.shape[0])])
        one = left.flat[left.place(walk.row, walk.column) + r.x]
        summed = fold(one * right.at(walk.block.channel, walk.row, r.x), [r.x], [depth])
        by_tiles(sketch, summed, walk, (xo, b, yo))


@dataclass(frozen=True)
class Attention(Core):
    """softmax(q k + bias) v, for 16 queries at a time. They lie along the lanes of the scores.

    Buffers: q, k and v, each with a token in a pixel; the scores' factor; their bias, as [biases,
    blocks of queries, keys, 16]; and where each head starts in q, k and v. The output has `heads`
    of them side by side in each row.
    """

    depth: int
    keys: int
    heads: int
    biases: int  # 0 for none, or after how many heads they repeat

    def reach(self, source: Shape) -> Border:
        return NO_BORDER

    def define(self, sketch: Sketch) -> None:
        (channels, rows, count), cpu, out = sketch.shape, sketch.cpu, sketch.out
        (factor, bias), blocks, at = sketch.buffers[3:5], -(-count // LANES), [queries, head]

        def read(which: int, token: Expr, channel: Expr) -> Expr:
            source, start = sketch.buffers[which], sketch.buffers[5 + which].at(0, 0, head)
            first = hl.unsafe_promise_clamped(start, 0, 2**29)
            return source.flat[first + source.place(0, token) + channel]

        turned, scores, weights, share, place = hl.funcs("turned scores weights share place")
        turned[[c, key, *at]] = (
            read(0, hl.min(queries * LANES + c, count - 1), key) * factor.flat[0]
        )
        d, k = hl.RDom([(0, self.depth)]), hl.RDom([(0, self.keys)])
        product = turned[[c, d.x, *at]] * read(1, xi, d.x)
        first = fold(product, [d.x], [self.depth], [c, xi, yi, *at])
        score = hl.Expr(first.total[[c, key, 0, *at]])
        if self.biases:
            score += bias.flat[
                ((head % self.biases * blocks + queries) * self.keys + key) * LANES + c
            ]
        scores[[c, key, *at]] = score
        top, *tops = self._over_keys(scores, hl.max, LOWEST)
        weights[[c, key, *at]] = exp2(scores[[c, key, *at]] - top[[c, *at]], sketch.kernel.rough)
        total, *totals = self._over_keys(weights, lambda one, other: one + other, 0)
        share[[c, *at]] = 1 / total[[c, *at]]

        shape = (channels // self.heads, 1, LANES)
        walk = Walk(cpu, choose_tile(cpu, shape), shape)
        each, block = [c, xi, yi, b, xo, *at], walk.block
        column = hl.min(xo * walk.tile.columns, LANES - walk.tile.columns) + xi
        product = weights[[column, k.x, *at]] * read(2, k.x, block.channel)
        second = fold(product, [k.x], [self.keys], each)
        token = hl.min(queries * LANES + column, count - 1)
        where = head % self.heads * shape[0] + block.channel, head // self.heads, token
        value = sketch.tail(second.total[each] * share[[column, *at]], each, where)
        place[each] = where[0] + sketch.result.place(*where[1:])

        sizes = block.size, walk.tile.columns, walk.counts["xo"], walk.counts["b"]
        r, task = hl.RDom([(0, n) for n in (*sizes, blocks, rows * self.heads)]), hl.RVar("task")
        stage = sketch.scatter(place, value, [r[0], r[1], 0, r[3], r[2], r[4], r[5]])
        sketch.share(stage.fuse(r[4], r[5], task), task, self.keys)
        sketch.pause(r[2], block)
        held(second, block, walk.tile, out, r[2])
        lanes = Block(cpu, LANES // cpu.lanes)
        turned.compute_at(out, task).store_in(LOCAL).bound(c, 0, LANES).unroll(c)
        for func in (scores, weights, share, top, *tops, *totals):
            lanes.vectorize(func.compute_at(out, task).store_in(LOCAL).bound(c, 0, LANES))
        for func in (*tops, *totals):
            lanes.vectorize(func.unroll(part).update()).unroll(part)
        tile = choose_tile(cpu, (LANES, 1, self.keys), whole=True)
        scores.bound(key, 0, self.keys).split(key, xo, xi, tile.columns, SHIFT).unroll(xi)
        in_registers(first, lanes, tile, scores, xo)

    def _over_keys(self, values: Any, join: Callable[..., Expr], start: float) -> tuple[Any, Any]:
        """The result, and the function that holds its parts."""
        result, parts, at = hl.Func(), hl.Func(), [queries, head]
        whole, r = self.keys // _PARTS * _PARTS, hl.RDom([(0, self.keys // _PARTS)])
        last = values[[c, hl.min(whole + part, self.keys - 1), *at]]
        parts[[c, part, *at]] = hl.select(whole + part < self.keys, last, hl.f32(start))
        more = values[[c, r.x * _PARTS + part, *at]]
        parts[[c, part, *at]] = join(hl.Expr(parts[[c, part, *at]]), hl.Expr(more))
        parts.update().reorder(c, part, r.x)
        found = [hl.Expr(parts[[c, i, *at]]) for i in range(_PARTS)]
        result[[c, *at]] = join(join(*found[:2]), join(*found[2:]))
        return result, parts
