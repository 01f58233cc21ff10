"""The steps of a library: each a kernel, with the places of its buffers."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from polu_export.compiler.native import nodes
from polu_export.compiler.native.cores.copies import Gather, Map
from polu_export.compiler.native.fusion import Group, fuse
from polu_export.compiler.native.memory import LINE, Workspace, allocate, margin
from polu_export.compiler.native.nodes import Node, apply, in_order
from polu_export.compiler.native.specs import LANES, Kernel, Layout, Operation, round_up
from polu_export.errors import PoluError
from polu_export.util.arrays import Array

Space = Literal["WEIGHTS", "WORKSPACE", "INPUT", "OUTPUT"]
_Buffer = tuple[Layout, Space, int]
_LARGEST = 2**31 - 1  # bytes: kernels compute places in 32 bits


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    buffers: list[tuple[Space, int]]  # the inputs, then the output
    group: Group


@dataclass
class Program:
    workspace: Workspace
    weights: bytearray
    steps: list[Step] = field(default_factory=list)


def make_program(output: Node) -> Program:
    _copy_for_cores(output)
    groups = fuse(output)
    program = Program(allocate(groups), bytearray(margin(groups)))
    program.steps = [_step(program, group) for group in groups]
    program.weights += bytes(margin(groups))
    if max(program.workspace.size, len(program.weights)) > _LARGEST:
        raise PoluError("native code is limited to 2 GB of weights and 2 GB of layers")
    return program


def _copy_for_cores(output: Node) -> None:
    """Cores read from the workspace, where a tensor can have its channels last and a border."""
    for node in in_order(output):
        if node.kind == nodes.CORE and (x := node.inputs[0]).kind == nodes.INPUT:
            node.inputs[0] = x.copies.setdefault("plain", apply("Identity", x))


def _step(program: Program, group: Group) -> Step:
    core = group.core
    buffers = [_buffer(program, node) for node in core.inputs] if core else []
    if core and isinstance(core.core, Gather):
        buffers += _tables(program, core, buffers[0][0])
    places: dict[Node, int] = {core: 0} if core else {}
    tail = [Operation("core")] if core else []
    for node in group.tail:
        for operand in node.inputs:
            if operand not in places:
                places[operand] = len(tail)
                tail.append(Operation("load", (len(buffers),)))
                buffers.append(_buffer(program, operand))
        places[node] = len(tail)
        kind = "Identity" if node.kind == nodes.OUTPUT else node.kind
        tail.append(Operation(kind, tuple(places[x] for x in node.inputs), node.power))
    buffers.append(_buffer(program, group.result))
    *inputs, output = (layout for layout, _, _ in buffers)
    kernel = Kernel((core and core.core) or Map(), tuple(tail), tuple(inputs), output)
    return Step(kernel, [(space, offset) for _, space, offset in buffers], group)


def _buffer(program: Program, node: Node) -> _Buffer:
    channels, height, width = node.shape
    if node.kind in (nodes.INPUT, nodes.OUTPUT):
        is_bytes = node.dtype == "uint8"
        strides = (1, width * channels, channels) if is_bytes else (height * width, width, 1)
        return Layout(node.shape, strides, node.dtype), "OUTPUT" if node.inputs else "INPUT", 0
    if node.kind not in (nodes.CONSTANT, nodes.PACKED):
        placed = program.workspace.tensors[node]
        return placed.layout, "WORKSPACE", placed.offset
    assert node.array is not None
    if node.kind == nodes.PACKED:
        return Layout(node.shape, (0, 0, 0), node.dtype), "WEIGHTS", _store(program, node.array)
    return _constant(program, node.array)


def _constant(program: Program, array: Array) -> _Buffer:
    channels, height, width = array.shape
    pixel = round_up(channels, LANES) if channels > 1 else 1
    last = np.pad(array, ((0, pixel - channels), (0, 0), (0, 0)), "edge").transpose(1, 2, 0)
    layout = Layout((channels, height, width), (1, width * pixel, pixel), array.dtype.name)
    return layout, "WEIGHTS", _store(program, last)


def _tables(program: Program, gather: Node, source: Layout) -> list[_Buffer]:
    """Most movements treat each pixel alike, and then need no table of the tensor's size."""
    assert gather.array is not None
    places = source.offsets(gather.array).astype(np.int32)
    by_pixel = places[:1] - places[:1, :1, :1]
    rest = places - by_pixel
    rest = rest[:, :1, :1] if (rest == rest[:, :1, :1]).all() else rest
    return [_constant(program, by_pixel), _constant(program, rest)]


def _store(program: Program, array: Array) -> int:
    offset = round_up(len(program.weights), LINE)
    program.weights += bytes(offset - len(program.weights)) + array.tobytes()
    return offset
