"""One kernel as assembly: its algorithm, its tail and its schedule, put together."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import halide as hl

from polu_export.compiler.native import specs
from polu_export.compiler.native.kernels import algorithms, schedules
from polu_export.compiler.native.kernels.algorithms import Block, b, c, i, j, x, y
from polu_export.compiler.native.kernels.buffers import Buffer, Probe
from polu_export.compiler.native.kernels.elementwise import apply_tail, quantize
from polu_export.compiler.native.kernels.tiles import Cpu, choose_tile, map_tile, vector_count
from polu_export.compiler.native.specs import PACK, Kernel

_Arguments = tuple[Sequence[Buffer], Probe]
_FEATURES = "no_runtime-no_asserts-no_bounds_query-user_context"
_SHARED_FROM = 4096  # vector operations: less is not worth waking another thread for
_CACHED_WEIGHTS = 2**19  # bytes that stay in a core's second-level cache beside its inputs


def generate(kernel: Kernel, name: str, cpu: Cpu, target: str, path: Path) -> None:
    buffers = [Buffer(layout, index) for index, layout in enumerate(kernel.inputs)]
    probe, out = Probe.new(), hl.Func("out")
    match kernel.core:
        case specs.Spectrum():
            define = _spectrum
        case specs.Winograd():
            define = _winograd
        case specs.Product() | specs.Depthwise() | specs.Across():
            define = _reduction
        case _:
            define = _map
    for axis, (variable, (size, stride)) in enumerate(define(out, kernel, (buffers, probe), cpu)):
        out.bound(variable, 0, size).output_buffer().dim(axis).set_bounds(0, size).set_stride(
            stride
        )
    scalars = [probe.keep, probe.force, probe.span, probe.early]
    arguments = [*scalars, *(buffer.flat for buffer in buffers)]
    out.compile_to_assembly(str(path), arguments, name, hl.Target(f"{target}-{_FEATURES}"))


# Each of these defines and schedules `out`, and gives the size and the stride of each of its axes.
_Axes = list[tuple[Any, tuple[int, int]]]


def _blocks(kernel: Kernel, block: Block) -> _Axes:
    count = vector_count(block.cpu, kernel.output.shape[0]) // block.vectors
    return [(c, (block.size, 1)), (b, (count, block.size))]


def _pixels(kernel: Kernel) -> _Axes:
    (_, height, width), (_, row, pixel) = kernel.output.shape, kernel.output.strides
    return [(x, (width, pixel)), (y, (height, row))]


def _is_large(kernel: Kernel, work: float) -> bool:
    return math.prod(kernel.output.shape) / 16 * (work + 4 * len(kernel.tail)) >= _SHARED_FROM


def _order(kernel: Kernel, terms: int) -> str:
    size = kernel.output.shape[0] * terms * 4 // PACK[kernel.inputs[0].dtype]
    return "weights" if size > _CACHED_WEIGHTS else "inputs"


def _spare(kernel: Kernel, cpu: Cpu) -> int:
    """Without one instruction for it, a sum of integer products passes through a register."""
    pack = PACK[kernel.inputs[0].dtype]
    return 1 if pack == 1 or cpu.sums_four_bytes else 1 + pack // 2


def _map(out: Any, kernel: Kernel, arguments: _Arguments, cpu: Cpu) -> _Axes:
    shape, is_wide = kernel.output.shape, kernel.output.is_wide
    block = Block(cpu, map_tile(cpu, shape).vectors)
    channel, variables = (block.channel, [c, b, x, y]) if is_wide else (c, [c, x, y])
    core = None
    if isinstance(kernel.core, specs.Concat):
        core = algorithms.concat(kernel.core, arguments[0], channel)
    elif kernel.core:
        core = algorithms.gather(arguments[0], channel)
    out[variables], _ = apply_tail(
        kernel, core, lambda buffer: buffer.broadcast(channel, y, x), arguments, variables
    )
    if is_wide:
        schedules.by_channels(out, block, _is_large(kernel, 0))
        return _blocks(kernel, block) + _pixels(kernel)
    schedules.by_pixels(out, shape, cpu.lanes, _is_large(kernel, 0))
    return [(c, (shape[0], kernel.output.strides[0])), *_pixels(kernel)]


def _reduction(out: Any, kernel: Kernel, arguments: _Arguments, cpu: Cpu) -> _Axes:
    core, shape, buffers = kernel.core, kernel.output.shape, arguments[0]
    if isinstance(core, specs.Product):
        tile = choose_tile(cpu, shape, _spare(kernel, cpu), core.groups)
        summed = algorithms.product(core, buffers, block := Block(cpu, tile.vectors), shape[0])
        order = _order(kernel, core.depth * math.prod(core.window.taps))
    else:
        tile, order = map_tile(cpu, shape, 8), "pixels"
        block = Block(cpu, tile.vectors)
        if isinstance(core, specs.Depthwise):
            summed = algorithms.depthwise(core, buffers, block)
        else:
            assert isinstance(core, specs.Across)
            summed = algorithms.across(core, buffers[0])
    raw, at = hl.Func("raw"), [c, b, x, y]
    raw[at] = summed.total[at]
    out[at], halfway = apply_tail(
        kernel, raw[at], lambda t: t.broadcast(block.channel, y, x), arguments, at
    )
    parallel = _is_large(kernel, math.prod(summed.lengths) / summed.pack)
    schedules.reduction(out, (summed, raw, halfway), block, tile, order, parallel)
    return _blocks(kernel, block) + _pixels(kernel)


def _spectrum(out: Any, kernel: Kernel, arguments: _Arguments, cpu: Cpu) -> _Axes:
    assert isinstance(kernel.core, specs.Spectrum)
    tiling, buffers, block = kernel.core.tiling, arguments[0], Block(cpu, 1)
    (down, across), side, (_, by_tile, by_term) = tiling.tiles, tiling.side, kernel.output.strides
    half, value = algorithms.spectrum(tiling, buffers[0], block)
    if buffers[1:]:
        factor, largest = (buffers[1].flat[at] for at in (j * side + i, side**2))
        value = quantize(value * factor, -largest, largest, kernel.output.dtype)
    out[c, b, i, j, x, y] = value
    schedules.spectrum(out, half, _is_large(kernel, side))
    terms = [(i, (side, by_term)), (j, (side, side * by_term))]
    return [*_blocks(kernel, block), *terms, (x, (across, by_tile)), (y, (down, across * by_tile))]


def _winograd(out: Any, kernel: Kernel, arguments: _Arguments, cpu: Cpu) -> _Axes:
    core, (channels, height, width) = kernel.core, kernel.output.shape
    assert isinstance(core, specs.Winograd)
    step, (down, across), (_, row, pixel) = (
        core.tiling.step,
        core.tiling.tiles,
        kernel.output.strides,
    )
    tile = choose_tile(cpu, (channels, down, across), _spare(kernel, cpu))
    stages = algorithms.winograd(core, arguments[0], block := Block(cpu, tile.vectors))
    top, left, inside = y * step + j, x * step + i, None
    if height % step or width % step:
        inside = (top < height) & (left < width)
        top, left = hl.min(top, height - 1), hl.min(left, width - 1)
    at, tiles = [c, b, i, j, x, y], stages[-1][c, i, j, b, x, y]
    out[at], halfway = apply_tail(
        kernel, tiles, lambda t: t.broadcast(block.channel, top, left), arguments, at, inside
    )
    chunk, order = (
        schedules.chunk_of(core.tiling, tile),
        _order(kernel, core.depth * core.tiling.side**2),
    )
    schedules.winograd(
        out, (*stages, halfway), block, tile, chunk, order, _is_large(kernel, core.depth)
    )
    within = [(i, (step, pixel)), (j, (step, row))]
    return [*_blocks(kernel, block), *within, (x, (across, step * pixel)), (y, (down, step * row))]
