"""One number for each pixel, from all its channels."""

from dataclasses import dataclass

import halide as hl

from polu_export.compiler.native.kernels.elementwise import LOWEST, OPERATIONS
from polu_export.compiler.native.kernels.sketch import LOCAL, Sketch, b, lane
from polu_export.compiler.native.kernels.tiles import Tile
from polu_export.compiler.native.kernels.walks import Walk, xi, xo, yi, yo
from polu_export.compiler.native.specs import NO_BORDER, Border, Core, Shape

_PIXELS = 4  # at a time, to overlap their latencies


@dataclass(frozen=True)
class Across(Core):
    """Buffers: the input, and the operand of `first`."""

    combine: str  # add, squares, max or extent, which is the largest magnitude
    by_rows: bool = False  # whether a whole row of a narrow input counts as one pixel

    def reach(self, source: Shape) -> Border:
        return NO_BORDER

    def band(self, rows: range) -> tuple[Core, range]:
        return self, rows

    def define(self, sketch: Sketch) -> None:
        (source, *others), lanes = sketch.buffers, sketch.cpu.lanes
        channels, tile = source.layout.shape[0], Tile(1, 1, min(_PIXELS, sketch.shape[2]))
        channels *= source.layout.shape[2] if self.by_rows else 1
        walk, pixel = Walk(sketch.cpu, tile, sketch.shape), [xi, yi, xo, yo]
        start = hl.f32(LOWEST if self.combine == "max" else 0)
        join = hl.max if self.combine in ("max", "extent") else OPERATIONS["Add"]

        def term(first: hl.Expr) -> hl.Expr:
            at = first + lane, walk.row, walk.column
            value = source.flat[source.place(*at[1:]) + at[0]]
            value = OPERATIONS[self.first](value, others[0].broadcast(*at)) if self.first else value
            return {"squares": value * value, "extent": hl.abs(value)}.get(self.combine, value)

        part, total = hl.funcs("part total")
        whole, rest = divmod(channels, lanes)
        last = hl.select(lane < rest, term(hl.Expr(whole * lanes)), start) if rest else start
        r, over = hl.RDom([(0, whole)]), hl.RDom([(0, lanes)])
        part[[lane, *pixel]] = last
        part[[lane, *pixel]] = join(hl.Expr(part[[lane, *pixel]]), term(r.x * lanes))
        total[pixel] = start
        total[pixel] = join(hl.Expr(total[pixel]), hl.Expr(part[[over.x, *pixel]]))

        level = walk.store(sketch, hl.Expr(total[pixel]), (b, xo, yo), channels / lanes + 8)
        part.compute_at(sketch.out, level).store_in(LOCAL).vectorize(lane).unroll(xi)
        part.update().reorder(lane, xi, r.x).vectorize(lane).unroll(xi)
        total.compute_at(sketch.out, level).store_in(LOCAL).unroll(xi)
        total.update().atomic().vectorize(over.x).unroll(xi)
