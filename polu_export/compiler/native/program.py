"""The steps of a library: each a kernel, with the places of its buffers."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from polu_export.compiler.native import nodes
from polu_export.compiler.native.bands import Run, plan_runs, size_of
from polu_export.compiler.native.cores.copies import Map
from polu_export.compiler.native.folding import folded
from polu_export.compiler.native.fusion import Group, fuse
from polu_export.compiler.native.memory import Workspace, allocate, margin
from polu_export.compiler.native.nodes import Node, apply, in_order
from polu_export.compiler.native.specs import (
    CACHE,
    LANES,
    LINE,
    Kernel,
    Layout,
    Operation,
    round_up,
)
from polu_export.errors import PoluError
from polu_export.util.arrays import Array

Space = Literal["WEIGHTS", "WORKSPACE", "INPUT", "OUTPUT"]
_LARGEST = 2**31 - 1  # bytes: kernels compute places in 32 bits
MOVE = -1


class Chore(NamedTuple):
    """Bytes of the workspace that are set to `byte` or, if that is `MOVE`, taken from `source`."""

    offset: int
    size: int
    byte: int
    source: int = 0


class _Buffer(NamedTuple):
    layout: Layout
    space: Space
    offset: int
    node: Node | None = None  # set if its rows follow the result's


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    buffers: list[tuple[Space, int]]  # the inputs, then the output
    group: Group
    chores: list[Chore] = field(default_factory=list)  # which follow the kernel


@dataclass
class Program:
    workspace: Workspace
    weights: bytearray
    steps: list[Step] = field(default_factory=list)

    @property
    def in_integers(self) -> bool:
        return any(step.kernel.core.precision.pack > 1 for step in self.steps)


def make_program(output: Node, rough: bool = False) -> Program:
    """If `rough`, four digits of an activation are enough."""
    _copy_for_cores(output)
    groups = fuse(output)
    runs = plan_runs(groups)
    program = Program(allocate(runs), bytearray(margin(groups)))
    for run in runs:
        whole = [_whole(program, group, rough) for group in run.groups]
        for band in range(len(run.rows[run.groups[0]])):
            for node, held in run.held.items() if band else ():
                program.steps[-1].chores.extend(_moves(program, node, *held[band - 1 : band + 1]))
            for group, (kernel, buffers) in zip(run.groups, whole, strict=True):
                if run.rows[group][band]:
                    program.steps.append(_step(run, band, group, kernel, buffers))
                if held_rows := run.held.get(group.result):
                    program.steps[-1].chores.extend(_clears(program, group.result, held_rows[band]))
    program.weights += bytes(margin(groups))
    if max(program.workspace.size, len(program.weights)) > _LARGEST:
        raise PoluError("native code is limited to 2 GB of weights and 2 GB of layers")
    return program


def _copy_for_cores(output: Node) -> None:
    """Cores read from the workspace, where a tensor can have its channels last and a border."""
    for node in in_order(output):
        for i, x in enumerate(node.inputs):
            if node.kind == nodes.CORE and x.kind == nodes.INPUT:
                node.inputs[i] = x.copies.setdefault("plain", apply("Identity", x))


def _whole(program: Program, group: Group, rough: bool) -> tuple[Kernel, list[_Buffer]]:
    """The kernel for all of a group's rows."""
    node, buffers, core = group.core, [], (group.core and group.core.core) or Map()
    if node:
        buffers = [
            _buffer(program, x, not i or bool(core.first)) for i, x in enumerate(node.inputs)
        ]
        offsets = [at.layout.offsets(some) for some, at in zip(node.places, buffers, strict=False)]
        buffers += [_constant(program, table.astype(np.int32)) for table in core.tables(offsets)]
    places: dict[Node, int] = {node: 0} if node else {}
    tail = [Operation("core")] if node else []
    for each in folded(group.tail):
        for operand in each.inputs:
            if operand not in places:
                places[operand] = len(tail)
                tail.append(Operation("load", (len(buffers),)))
                buffers.append(_buffer(program, operand, True))
        places[each] = len(tail)
        kind = "Identity" if each.kind == nodes.OUTPUT else each.kind
        tail.append(Operation(kind, tuple(places[x] for x in each.inputs), each.power))
    buffers.append(_buffer(program, group.result, True))
    *inputs, output = (buffer.layout for buffer in buffers)
    return Kernel(core, tuple(tail), tuple(inputs), output, rough), buffers


def _step(run: Run, band: int, group: Group, kernel: Kernel, buffers: list[_Buffer]) -> Step:
    rows, core, cut = run.rows[group][band], kernel.core, []
    needed = rows
    if len(run.groups) > 1 and group.core:
        core, needed = core.band(rows) or (core, rows)
    for index, (layout, space, offset, node) in enumerate(buffers):
        (channels, height, width), some = layout.shape, rows if index else needed
        if len(run.groups) > 1 and node and (height > 1 or (group.core and not index)):
            first, top = max(0, some.start), run.held[node][band].start if node in run.held else 0
            offset += (first - top) * layout.row_bytes
            layout = replace(
                layout, shape=(channels, max(1, min(some.stop, height) - first), width)
            )
        near = node is None or node in run.held or size_of(node) < CACHE * 3 // 4
        cut.append(_Buffer(replace(layout, distant=not near), space, offset))
    *inputs, output = (buffer.layout for buffer in cut)
    kernel = replace(kernel, core=core, inputs=tuple(inputs), output=output)
    return Step(kernel, [(buffer.space, buffer.offset) for buffer in cut], group)


def _moves(program: Program, node: Node, before: range, now: range) -> list[Chore]:
    placed, count = program.workspace.tensors[node], min(before.stop, now.stop) - now.start
    row, gone = placed.layout.row_bytes, now.start - before.start
    move = Chore(placed.start, count * row, MOVE, placed.start + gone * row)
    return [move] * (count > 0 and gone > 0)


def _clears(program: Program, node: Node, held: range) -> list[Chore]:
    """The rows of its border above and below."""
    placed, row = program.workspace.tensors[node], program.workspace.tensors[node].layout.row_bytes
    above, below = range(held.start, 0), range(max(held.start, node.shape[1]), held.stop)
    return [
        Chore(placed.start + (rows.start - held.start) * row, len(rows) * row, node.zero)
        for rows in (above, below)
        if rows
    ]


def _buffer(program: Program, node: Node, by_rows: bool) -> _Buffer:
    (channels, height, width), own = node.shape, node if by_rows else None
    if node.kind in (nodes.INPUT, nodes.OUTPUT):
        is_bytes = node.dtype == "uint8"
        strides = (1, width * channels, channels) if is_bytes else (height * width, width, 1)
        layout = Layout(node.shape, strides, node.dtype)
        return _Buffer(layout, "OUTPUT" if node.inputs else "INPUT", 0, own)
    if node.array is None:
        placed = program.workspace.tensors[node]
        return _Buffer(placed.layout, "WORKSPACE", placed.offset, own)
    if node.kind == nodes.PACKED:
        layout = Layout(node.shape, (0, 0, 0), node.dtype)
        return _Buffer(layout, "WEIGHTS", _store(program, node.array))
    return _constant(program, node.array)._replace(node=own)


def _constant(program: Program, array: Array) -> _Buffer:
    channels, height, width = array.shape
    pixel = round_up(channels, LANES) if channels > 1 else 1
    last = np.pad(array, ((0, pixel - channels), (0, 0), (0, 0)), "edge").transpose(1, 2, 0)
    layout = Layout((channels, height, width), (1, width * pixel, pixel), array.dtype.name)
    return _Buffer(layout, "WEIGHTS", _store(program, last))


def _store(program: Program, array: Array) -> int:
    offset = round_up(len(program.weights), LINE)
    program.weights += bytes(offset - len(program.weights)) + array.tobytes()
    return offset
