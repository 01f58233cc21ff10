"""What each core computes.

`c` is a channel within a block, and `b` the block. `x` and `y` are pixels or, for Winograd, tiles.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import halide as hl

from polu_export.compiler.native.kernels.buffers import Buffer, Expr
from polu_export.compiler.native.kernels.tiles import Cpu
from polu_export.compiler.native.specs import (
    LANES,
    PACK,
    Across,
    Concat,
    Depthwise,
    Product,
    Sliding,
    Tiling,
    Winograd,
)
from polu_export.compiler.toom_cook import transforms
from polu_export.util.arrays import Array

c, b, x, y, i, j, term = (hl.Var(name) for name in ("c", "b", "x", "y", "i", "j", "term"))
_LOWEST = -3.4028234e38


@dataclass(frozen=True)
class Block:
    cpu: Cpu
    vectors: int

    @property
    def size(self) -> int:
        return self.vectors * self.cpu.lanes

    @property
    def channel(self) -> Expr:
        return b * self.size + c


@dataclass(frozen=True)
class Sum:
    """A reduction: its function, its loops from the innermost out, and the length of each."""

    total: Any
    loops: list[Any]
    lengths: list[int]
    pack: int = 1  # If above 1, the first loop is summed within a lane.
    pairs: Any = None  # the function that adds two byte products, where a CPU needs that step


def _slide(window: Sliding, dy: Expr, dx: Expr) -> tuple[Expr, Expr]:
    down, across = (
        at * window.strides[axis] + tap * window.dilations[axis] - window.before[axis]
        for axis, (at, tap) in enumerate([(y, dy), (x, dx)])
    )
    return down, across


def _multiply(
    block: Block,
    buffers: Sequence[Buffer],
    start: Callable[[Expr, Expr], Expr],
    sizes: tuple[int, int, int],
    terms: int = 0,
) -> Sum:
    """The sum over a depth and two axes of taps. `start` gives a tap's place in the input."""
    (source, weights, *_), (depth, down, across), lanes = buffers, sizes, block.cpu.lanes
    pack, variables = PACK[source.layout.dtype], [c, b, x, y, *[term] * bool(terms)]
    rows, first = depth // pack * down * across, (b * block.vectors + c // lanes) * lanes

    def factors(part: Expr, k: Expr, dx: Expr, dy: Expr) -> tuple[Expr, Expr]:
        matrix = first // LANES * max(1, terms) + (term if terms else 0)
        row = matrix * rows + (dy * across + dx) * (depth // pack) + k
        weight = weights.flat[(row * LANES + first % LANES + c % lanes) * pack + part]
        weight = hl.reinterpret(hl.Int(8), weight) if pack == 4 else weight
        return source.flat[start(dy, dx) + k * pack + part], weight

    in_pairs = pack == 4 and not block.cpu.sums_four_bytes
    lengths = [2 if in_pairs else pack, depth // pack, across, down]
    r, total, pairs = hl.RDom([(0, n) for n in lengths]), hl.Func("total"), None
    loops, kind = [r.x, r.y, r.z, r.w], hl.f32 if pack == 1 else hl.i32
    total[variables] = kind(0)
    if in_pairs:  # Weights within +-64 never saturate here.
        pairs, two, (k, dx, dy) = hl.Func("pairs"), hl.RDom([(0, 2)]), (hl.Var() for _ in range(3))
        at = [i, k, dx, dy, *variables]
        pairs[at] = hl.i16(0)
        value, weight = factors(2 * i + two.x, k, dx, dy)
        pairs[at] = hl.saturating_add(hl.Expr(pairs[at]), hl.i16(value) * hl.i16(weight))
        total[variables] += hl.i32(pairs[[*loops, *variables]])
        pairs = (pairs, two.x)
    else:
        value, weight = factors(*loops)
        total[variables] += kind(value) * kind(weight)
    return Sum(total, loops, lengths, lengths[0], pairs)


def product(core: Product, buffers: Sequence[Buffer], block: Block, outputs: int) -> Sum:
    source = buffers[0]
    group = b // (outputs // core.groups // block.size) if core.groups > 1 else 0
    first = group * (source.layout.shape[0] // core.groups)

    def start(dy: Expr, dx: Expr) -> Expr:
        return source.place(*_slide(core.window, dy, dx)) + first

    return _multiply(block, buffers, start, (core.depth, *core.window.taps))


def _fold(combine: str, value: Expr, loops: list[Any], lengths: list[int]) -> Sum:
    total = hl.Func("total")
    total[c, b, x, y] = hl.f32(_LOWEST if combine == "max" else 0)
    so_far = hl.Expr(total[c, b, x, y])
    total[c, b, x, y] = hl.max(so_far, value) if combine == "max" else so_far + value
    return Sum(total, loops, lengths)


def depthwise(core: Depthwise, buffers: Sequence[Buffer], block: Block) -> Sum:
    (down, across), (_, height, width) = core.window.taps, buffers[0].layout.shape
    r = hl.RDom([(0, across), (0, down)])
    row, column = _slide(core.window, r.y, r.x)
    if core.combine == "max":  # It has no border. The nearest pixel is in the window anyway.
        near = hl.clamp(row, 0, height - 1), hl.clamp(column, 0, width - 1)
        value = buffers[0].at(block.channel, *near)
        if core.window.dilations != (1, 1):
            value = hl.select((near[0] == row) & (near[1] == column), value, hl.f32(_LOWEST))
    else:
        value = buffers[0].at(block.channel, row, column)
    if core.combine == "weigh":
        value *= buffers[1].at(block.channel, 0, r.y * across + r.x)
    return _fold(core.combine, value, [r.x, r.y], [across, down])


def across(core: Across, source: Buffer) -> Sum:
    r = hl.RDom([(0, source.layout.shape[0])])
    return _fold(core.combine, source.at(r.x, y, x), [r.x], [source.layout.shape[0]])


def concat(core: Concat, buffers: Sequence[Buffer], channel: Expr) -> Expr:
    along, value = (channel, y, x)[core.axis], None
    for buffer, size, end in zip(buffers, core.sizes, accumulate(core.sizes), strict=False):
        at = [channel, y, x]
        # Lanes of other parts read harmlessly beside this one.
        at[core.axis] = along - (end - size)
        if core.axis:
            at[core.axis] = hl.clamp(at[core.axis], 0, max(0, size - 1))
        part = buffer.broadcast(*at)
        value = part if value is None else hl.select(along >= end - size, part, value)
    return value


def gather(buffers: Sequence[Buffer], channel: Expr) -> Expr:
    place = buffers[1].broadcast(channel, y, x) + buffers[2].broadcast(channel, y, x)
    return buffers[0].flat[hl.unsafe_promise_clamped(place, 0, 2**29)]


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


def spectrum(tiling: Tiling, source: Buffer, block: Block) -> tuple[Any, Expr]:
    """The transform along the height, and along both axes, at terms `i` across and `j` down."""
    matrix, half = transforms(tiling.step, tiling.taps)[2], hl.Func("half")
    top, left = y * tiling.step - tiling.before[0], x * tiling.step - tiling.before[1]
    half[c, i, j, b, x, y] = _mix(matrix, j, lambda n: source.at(block.channel, top + n, left + i))
    return half, _mix(matrix, i, lambda n: hl.Expr(half[c, n, j, b, x, y]))


def winograd(core: Winograd, buffers: Sequence[Buffer], block: Block) -> tuple[Sum, Any, Any, Any]:
    """The products, those in float, their transform along the height, and the tiles of outputs."""
    tiling, source, side = core.tiling, buffers[0], core.tiling.side
    start = source.place(y * tiling.tiles[1] + x, term)
    summed = _multiply(block, buffers, lambda *_: start, (core.depth, 1, 1), side**2)
    terms, half, tiles = hl.Func("terms"), hl.Func("half"), hl.Func("tiles")
    value = hl.f32(summed.total[c, b, x, y, term])
    terms[c, b, x, y, term] = (
        value * buffers[2].at(block.channel, 0, term) if summed.pack > 1 else value
    )
    matrix = transforms(tiling.step, tiling.taps)[0]
    half[c, i, j, b, x, y] = _mix(matrix, j, lambda n: hl.Expr(terms[c, b, x, y, n * side + i]))
    tiles[c, i, j, b, x, y] = _mix(matrix, i, lambda n: hl.Expr(half[c, n, j, b, x, y]))
    return summed, terms, half, tiles
