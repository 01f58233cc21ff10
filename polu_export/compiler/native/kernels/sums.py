"""Sums that are held in registers, a tile of outputs at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import halide as hl

from polu_export.compiler.native.kernels.buffers import TYPES, Expr
from polu_export.compiler.native.kernels.elementwise import LONG
from polu_export.compiler.native.kernels.sketch import LOCAL, Block, Sketch, b, c, lane, vector
from polu_export.compiler.native.kernels.tiles import Tile
from polu_export.compiler.native.kernels.walks import TILED, Input, Walk, xi, yi
from polu_export.compiler.native.specs import LANES, LINE

term, half = hl.vars("term half")
_UNROLLED = 96  # multiplications in one pass of a loop
_SHORT_TAIL = 9  # operations, up to which a tile goes through them straight from its registers


@dataclass(frozen=True)
class Sum:
    """A reduction: its function, its loops from the innermost out, and the length of each."""

    total: Any
    loops: list[Any]
    lengths: list[int]
    pack: int = 1  # If above 1, the first loop is summed within a lane.
    pairs: Any = None  # the function that adds two byte products, where a CPU needs that step
    fetch: Callable[[Any, Any], None] | None = None  # for a stage and its loop over the depth
    slides: bool = False  # whether neighbouring pixels read the same values in its first loop


def fold(value: Expr, loops: Sequence[Any], lengths: Sequence[int], variables: Any = TILED) -> Sum:
    total = hl.Func("total")
    total[variables] = hl.cast(value.type(), 0)
    total[variables] += value
    return Sum(total, list(loops), list(lengths))


def spare_registers(sketch: Sketch) -> int:
    """Without one instruction for it, a sum of integer products passes through a register."""
    return 1 + sketch.kernel.core.precision.pack // 2 * (not sketch.cpu.sums_four_bytes)


def multiply(
    sketch: Sketch,
    block: Block,
    start: Callable[[Expr, Expr], Expr],
    sizes: tuple[int, int, int],
    terms: int = 0,
    turn: tuple[Expr, int] | None = None,
) -> Sum:
    """The sum over a depth and two axes of taps. `start` gives a tap's place in the input.

    `turn` says which of how many tiles in a row this is that use the same weights. Each then asks
    memory for its share of the next weights, which arrive while it multiplies.
    """
    (source, weights, *_), (depth, down, across), lanes = sketch.buffers, sizes, block.cpu.lanes
    precision, variables = sketch.kernel.core.precision, [*TILED, *[term] * bool(terms)]
    pack, kind = precision.pack, TYPES[precision.total]
    rows, first = depth // pack * down * across, (b * block.vectors + c // lanes) * lanes
    spacing = weights.layout.strides[1] // LANES or rows  # Computed weights have their own.

    def soon(row: Expr) -> Expr:
        """A row of weights for 16 outputs is one cache line."""
        if turn is None:
            return 0
        (index, count), runs = turn, -(-block.size // LANES)
        own, line = b * block.size // LANES, LINE // weights.item
        if terms:  # The next term's are a run for each 16 outputs.
            each = -(-runs // count)
            run = own + index * runs // count + row * each // rows
            return weights.ask(
                ((run * terms + term + 1) * rows + row * each % rows) * line, each * line
            )
        share = -(-runs * line // count)
        return weights.ask((own + runs) * rows * line + (index * rows + row) * share, share)

    def factors(part: Expr, k: Expr, dx: Expr, dy: Expr) -> tuple[Expr, Expr]:
        matrix = first // LANES * max(1, terms) + (term if terms else 0)
        row = (dy * across + dx) * (depth // pack) + k
        place = ((matrix * spacing + row) * LANES + first % LANES + c % lanes) * pack + part
        return source.flat[start(dy, dx) + k * pack + part + soon(row)], weights.flat[place]

    in_pairs = pack == 4 and not (block.cpu.sums_four_bytes or precision.centre)
    lengths = [2 if in_pairs else pack, depth // pack, across, down]
    r = hl.RDom([(0, n) for n in lengths])
    loops, pairs = [r.x, r.y, r.z, r.w], None
    if in_pairs:  # Weights within +-64 never saturate here.
        inner, two, (k, dx, dy) = hl.Func("pairs"), hl.RDom([(0, 2)]), (hl.Var() for _ in range(3))
        at = [half, k, dx, dy, *variables]
        inner[at] = hl.i16(0)
        value, weight = factors(2 * half + two.x, k, dx, dy)
        inner[at] = hl.saturating_add(hl.Expr(inner[at]), hl.i16(value) * hl.i16(weight))
        product, pairs = hl.i32(inner[[*loops, *variables]]), (inner, two.x)
    else:
        value, weight = factors(*loops)
        if precision.centre:
            value = hl.reinterpret(hl.Int(8), value ^ hl.u8(precision.centre))
        product = hl.cast(kind, value) * hl.cast(kind, weight)
    summed = fold(product, loops, lengths, variables)
    return replace(
        summed,
        pack=lengths[0],
        pairs=pairs,
        fetch=partial(sketch.fetch, buffers=[weights]) if turn else None,
    )


def in_registers(summed: Sum, block: Block, tile: Tile, stage: Any, level: Any) -> None:
    total, loops, lanes = summed.total, summed.loops, block.cpu.lanes
    total.compute_at(stage, level).store_in(LOCAL)
    total.bound_extent(xi, tile.columns).bound_extent(yi, tile.rows)
    total.vectorize(c, lanes).unroll(c).unroll(xi).unroll(yi)
    update = total.update().split(c, vector, lane, lanes).never_partition_all()
    size, outer = tile.vectors * tile.rows * tile.columns, int(summed.pack > 1 or summed.slides)
    if summed.slides:
        update.reorder(lane, loops[0], xi, yi, vector, *loops[1:]).unroll(loops[0])
        size = size * summed.lengths[0] // 2
    else:
        update.reorder(*loops[:outer], lane, vector, xi, yi, *loops[outer:])
    if summed.pack > 1:
        update.atomic().vectorize(loops[0])
    update.vectorize(lane).unroll(vector).unroll(xi).unroll(yi)
    if summed.fetch:
        summed.fetch(update, loops[1])
    for loop, length in list(zip(loops, summed.lengths, strict=True))[outer:]:
        if not block.cpu.unrolls:
            break
        if size * length > _UNROLLED:
            if size * 2 <= _UNROLLED // 2 and length % 2 == 0 and not summed.fetch:
                update.unroll(loop, 2)
            break
        update.unroll(loop)
        size *= length
    if summed.pairs:
        (pairs, two), both = summed.pairs, hl.Var("both")
        pairs.compute_at(total, vector).store_in(LOCAL).reorder(half, c)
        pairs.reorder_storage(half, c, *(v for v in pairs.args() if v.name() not in ("half", "c")))
        pairs.fuse(half, c, both).vectorize(both)
        pairs.update().reorder(two, half, c).atomic(True).vectorize(two).vectorize(half).vectorize(
            c
        )


def held(summed: Sum, block: Block, tile: Tile, stage: Any, level: Any) -> None:
    """Summed in registers, and then stored, so that a loop can read the tile."""
    raw = summed.total.in_()
    block.vectorize(raw.compute_at(stage, level).store_in(LOCAL)).unroll(xi).unroll(yi)
    in_registers(summed, block, tile, raw, hl.Var.outermost())


def by_tiles(
    sketch: Sketch, summed: Sum, walk: Walk, order: Sequence[Any], read: Input | None = None
) -> None:
    """A tile is summed, and then goes through the tail. See `Walk.store`."""
    work, tail = math.prod(summed.lengths) / summed.pack, sketch.kernel.tail
    short = len(tail) <= _SHORT_TAIL and not any(op.kind in LONG for op in tail)
    level = walk.store(sketch, summed.total[TILED], order, work, short, read)
    (in_registers if short else held)(summed, walk.block, walk.tile, sketch.out, level)
