"""The order in which each kernel does its work."""

from typing import Any

import halide as hl

from polu_export.compiler.native.kernels.algorithms import Block, Sum, b, c, i, j, term, x, y
from polu_export.compiler.native.kernels.tiles import Tile
from polu_export.compiler.native.specs import Pair, Shape, Tiling

lane, vector, xo, yo, xi, yi, task = (
    hl.Var(name) for name in ("lane", "vector", "xo", "yo", "xi", "yi", "task")
)
_SHIFT = hl.TailStrategy.ShiftInwards
# On a CPU this means the stack at worst. `Stack` itself turns to the heap above 16 KB.
_LOCAL = hl.MemoryType.Register
_UNROLLED = 96  # multiplications in one pass of a loop
_CHUNK = 16  # Winograd tiles whose products are held at once


def _share(out: Any, inner: Any, outer: Any, parallel: bool) -> None:
    out.fuse(inner, outer, task).never_partition_all()
    if parallel:
        out.parallel(task)


def _in_registers(summed: Sum, block: Block, tile: Tile, stage: Any, level: Any) -> None:
    total, loops, lanes = summed.total, summed.loops, block.cpu.lanes
    total.compute_at(stage, level).store_in(_LOCAL)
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
        pairs, two = summed.pairs
        both = hl.Var("both")
        pairs.compute_at(total, vector).store_in(_LOCAL).reorder(i, c)
        pairs.reorder_storage(i, c, *(v for v in pairs.args() if v.name() not in ("i", "c")))
        pairs.fuse(i, c, both).vectorize(both)
        pairs.update().reorder(two, i, c).atomic(True).vectorize(two).vectorize(i).vectorize(c)


def _by_vectors(stage: Any, block: Block) -> Any:
    """LLVM loads a vector of any other size than a power of two element by element."""
    return stage.vectorize(c, block.cpu.lanes).unroll(c).never_partition_all()


def _pause(halfway: Any, out: Any, level: Any, block: Block) -> None:
    """PoLU's chain of operations is too long for a CPU to overlap many. Two loops halve it."""
    if halfway is not None:
        _by_vectors(halfway.compute_at(out, level).store_in(_LOCAL), block)


def reduction(
    out: Any, stages: tuple[Sum, Any, Any], block: Block, tile: Tile, order: str, parallel: bool
) -> None:
    """A tile is summed in registers, and then goes through the tail a pixel at a time.

    `order` names what is read once: `inputs`, `weights`, or for a pool `pixels`.
    """
    summed, raw, halfway = stages
    _by_vectors(out.tile(x, y, xo, yo, xi, yi, tile.columns, tile.rows, _SHIFT), block)
    outer = {"inputs": (xo, b, yo), "weights": (xo, yo, b), "pixels": (b, xo, yo)}[order]
    out.reorder(c, xi, yi, *outer)
    _share(out, *outer[1:], parallel)
    raw.compute_at(out, outer[0]).bound_extent(x, tile.columns).bound_extent(y, tile.rows)
    _by_vectors(raw.store_in(_LOCAL), block).unroll(x).unroll(y)
    _pause(halfway, out, outer[0], block)
    _in_registers(summed, block, tile, raw, hl.Var.outermost())


def by_channels(out: Any, block: Block, parallel: bool) -> None:
    _by_vectors(out.reorder(c, b, x, y), block)
    if parallel:
        out.parallel(y)


def by_pixels(out: Any, shape: Shape, lanes: int, parallel: bool) -> None:
    """For few channels, and for the caller's own layout."""
    channels, _, width = shape
    if width >= lanes:
        out.vectorize(x, lanes, _SHIFT)
        out.unroll(c) if channels <= 4 else out.reorder(x, c, y)
    elif channels >= lanes:
        out.vectorize(c, lanes, _SHIFT)
    if parallel:
        out.parallel(y)


def spectrum(out: Any, half: Any, parallel: bool) -> None:
    out.reorder(c, i, j, b, x, y).vectorize(c).unroll(i)
    _share(out, x, y, parallel)
    half.compute_at(out, b).store_in(_LOCAL).reorder(c, j, i).vectorize(c).unroll(j)


def chunk_of(tiling: Tiling, tile: Tile) -> Pair:
    """As many whole register tiles as fit, so that each matrix of weights is loaded less often."""
    sizes = [tile.rows, tile.columns]
    for axis in (1, 0):
        repeats = -(-tiling.tiles[axis] // sizes[axis])
        fitting = (
            n
            for n in range(1, repeats + 1)
            if repeats % n == 0 and n * sizes[0] * sizes[1] <= _CHUNK
        )
        sizes[axis] = min(tiling.tiles[axis], sizes[axis] * max(fitting))
    return sizes[0], sizes[1]


def winograd(
    out: Any,
    stages: tuple[Sum, Any, Any, Any, Any],
    block: Block,
    tile: Tile,
    chunk: Pair,
    order: str,
    parallel: bool,
) -> None:
    summed, terms, half, tiles, halfway = stages
    place = hl.Var("place")
    _by_vectors(out.tile(x, y, xo, yo, xi, yi, chunk[1], chunk[0], _SHIFT), block)
    out.reorder(c, i, j, xi, yi, xo, yo, b).fuse(xo, yo, place)
    outer = (place, b) if order == "weights" else (b, place)
    out.reorder(*outer)
    _share(out, *outer, parallel)
    terms.compute_at(out, task).bound_extent(x, chunk[1]).bound_extent(y, chunk[0])
    terms.reorder_storage(c, term, x, y, b)
    terms.tile(x, y, xo, yo, xi, yi, tile.columns, tile.rows, _SHIFT)
    _by_vectors(terms.store_in(_LOCAL), block)
    terms.reorder(c, xi, yi, xo, yo, term, b).unroll(xi).unroll(yi).never_partition_all()
    _in_registers(summed, block, tile, terms, xo)
    tiles.compute_at(out, xi).store_in(_LOCAL).split(c, vector, lane, block.cpu.lanes)
    _pause(halfway, out, xi, block)
    tiles.reorder(lane, i, j, vector).vectorize(lane).unroll(i)
    half.compute_at(tiles, vector).store_in(_LOCAL).reorder(c, j, i).vectorize(c).unroll(j)
