"""Sums that are held in registers, a tile of outputs at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import halide as hl

from polu_export.compiler.native.kernels.buffers import TYPES, Expr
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
from polu_export.compiler.native.kernels.tiles import Tile
from polu_export.compiler.native.specs import LANES, Sliding

term, half = hl.vars("term half")
_UNROLLED = 96  # multiplications in one pass of a loop


@dataclass(frozen=True)
class Sum:
    """A reduction: its function, its loops from the innermost out, and the length of each."""

    total: Any
    loops: list[Any]
    lengths: list[int]
    pack: int = 1  # If above 1, the first loop is summed within a lane.
    pairs: Any = None  # the function that adds two byte products, where a CPU needs that step


def slide(window: Sliding, dy: Expr, dx: Expr) -> list[Expr]:
    return [
        at * window.strides[axis] + tap * window.dilations[axis] - window.before[axis]
        for axis, (at, tap) in enumerate([(y, dy), (x, dx)])
    ]


def spare_registers(sketch: Sketch) -> int:
    """Without one instruction for it, a sum of integer products passes through a register."""
    return 1 + sketch.kernel.core.precision.pack // 2 * (not sketch.cpu.sums_four_bytes)


def multiply(
    sketch: Sketch,
    block: Block,
    start: Callable[[Expr, Expr], Expr],
    sizes: tuple[int, int, int],
    terms: int = 0,
) -> Sum:
    """The sum over a depth and two axes of taps. `start` gives a tap's place in the input."""
    (source, weights, *_), (depth, down, across), lanes = sketch.buffers, sizes, block.cpu.lanes
    precision, variables = sketch.kernel.core.precision, [c, b, x, y, *[term] * bool(terms)]
    pack, kind = precision.pack, TYPES[precision.total]
    rows, first = depth // pack * down * across, (b * block.vectors + c // lanes) * lanes

    def factors(part: Expr, k: Expr, dx: Expr, dy: Expr) -> tuple[Expr, Expr]:
        matrix = first // LANES * max(1, terms) + (term if terms else 0)
        row = matrix * rows + (dy * across + dx) * (depth // pack) + k
        weight = weights.flat[(row * LANES + first % LANES + c % lanes) * pack + part]
        return source.flat[start(dy, dx) + k * pack + part], weight

    in_pairs = pack == 4 and not block.cpu.sums_four_bytes
    lengths = [2 if in_pairs else pack, depth // pack, across, down]
    r, total, pairs = hl.RDom([(0, n) for n in lengths]), hl.Func("total"), None
    loops = [r.x, r.y, r.z, r.w]
    total[variables] = hl.cast(kind, 0)
    if in_pairs:  # Weights within +-64 never saturate here.
        pairs, two, (k, dx, dy) = hl.Func("pairs"), hl.RDom([(0, 2)]), (hl.Var() for _ in range(3))
        at = [half, k, dx, dy, *variables]
        pairs[at] = hl.i16(0)
        value, weight = factors(2 * half + two.x, k, dx, dy)
        pairs[at] = hl.saturating_add(hl.Expr(pairs[at]), hl.i16(value) * hl.i16(weight))
        total[variables] += hl.i32(pairs[[*loops, *variables]])
        pairs = (pairs, two.x)
    else:
        value, weight = factors(*loops)
        total[variables] += hl.cast(kind, value) * hl.cast(kind, weight)
    return Sum(total, loops, lengths, lengths[0], pairs)


def in_registers(summed: Sum, block: Block, tile: Tile, stage: Any, level: Any) -> None:
    total, loops, lanes = summed.total, summed.loops, block.cpu.lanes
    total.compute_at(stage, level).store_in(LOCAL)
    total.bound_extent(x, tile.columns).bound_extent(y, tile.rows)
    total.vectorize(c, lanes).unroll(c).unroll(x).unroll(y)
    update = total.update().split(c, vector, lane, lanes).never_partition_all()
    within = loops[:1] if summed.pack > 1 else []
    update.reorder(*within, lane, vector, x, y, *loops[len(within) :])
    if within:
        update.atomic().vectorize(loops[0])
    update.vectorize(lane).unroll(vector).unroll(x).unroll(y)
    size = tile.vectors * tile.rows * tile.columns
    for loop, length in list(zip(loops, summed.lengths, strict=True))[len(within) :]:
        if size * length > _UNROLLED:
            if size * 2 <= _UNROLLED // 2 and length % 2 == 0:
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


def by_tiles(sketch: Sketch, summed: Sum, tile: Tile, order: Sequence[Any]) -> None:
    """A tile is summed, and then goes through the tail a pixel at a time.

    `order` holds `xo`, `yo` and `b`, from the innermost out.
    """
    out, raw, block, at = sketch.out, hl.Func("raw"), Block(sketch.cpu, tile.vectors), [c, b, x, y]
    raw[at] = summed.total[at]
    sketch.finish(raw[at], at, (block.channel, y, x))
    sketch.place(block)
    block.vectorize(out.tile(x, y, xo, yo, xi, yi, tile.columns, tile.rows, SHIFT))
    out.reorder(c, xi, yi, *order).fuse(*order[1:], task).never_partition_all()
    sketch.share(task, math.prod(summed.lengths) / summed.pack)
    raw.compute_at(out, order[0]).bound_extent(x, tile.columns).bound_extent(y, tile.rows)
    block.vectorize(raw.store_in(LOCAL)).unroll(x).unroll(y)
    sketch.pause(order[0], block)
    in_registers(summed, block, tile, raw, hl.Var.outermost())
