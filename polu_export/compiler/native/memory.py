"""Where each step's result lies in the workspace, and how.

Channels are last. A tensor that a window slides over has a border, so that no kernel tests for
edges. Only tensors of the same form take turns in such a place, so borders are filled only once.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from polu_export.compiler.native.bands import Run
from polu_export.compiler.native.fusion import Group
from polu_export.compiler.native.nodes import Node
from polu_export.compiler.native.specs import LANES, LINE, NO_BORDER, Layout, round_up
from polu_export.util.arrays import Array

_ALIASING = 1024  # Strides that are multiples of this crowd a few sets of the cache.


@dataclass(frozen=True)
class Placed:
    layout: Layout
    offset: int  # of the first element, in bytes
    start: int  # of its border


@dataclass
class Workspace:
    size: int
    tensors: dict[Node, Placed] = field(default_factory=dict)
    fills: list[tuple[int, int, int]] = field(default_factory=list)  # offset, size, byte


def margin(groups: Sequence[Group]) -> int:
    """How far a vector that is partly masked may reach past a buffer, in bytes."""
    return LINE + 4 * max(round_up(group.result.shape[0], LANES) for group in groups)


def allocate(runs: Sequence[Run]) -> Workspace:
    """The last group writes to the caller's memory. All that a run uses lives throughout it."""
    timed = [(i, run, group) for i, run in enumerate(runs) for group in run.groups]
    groups = [group for *_, group in timed]
    borders, space = _borders(groups), Workspace(edge := margin(groups))
    last_read = {x: i for i, _, group in timed for x in group.reads}
    reserved: dict[tuple[Layout, int, int, int], list[tuple[int, Node]]] = {}
    shared: list[tuple[int, int, Node]] = []  # start, end, tensor
    plain: list[tuple[Node, Layout, int, int]] = []
    for i, run, group in timed[:-1]:
        node, border, rows = group.result, borders[group.result], group.result.shape[1]
        if node in run.held:  # Its rows of border are cleared as they pass.
            border, rows = border * (0, 1), max(map(len, run.held[node]))
        layout, inner, size = _arrange(node, border, rows)
        if not border.any():
            shared = sorted((p for p in shared if last_read[p[2]] >= i), key=lambda p: p[0])
            ends, starts = [0, *(p[1] for p in shared)], [*(p[0] for p in shared), np.inf]
            start = next(a for a, b in zip(ends, starts, strict=True) if b - a >= size)
            shared.append((start, start + size, node))
            plain.append((node, layout, start, start + size))
            continue
        places = reserved.setdefault((layout, inner, size, node.zero), [])
        free = next((place for place in places if last_read[place[1]] < i), None)
        if free:
            places.remove(free)
        else:
            space.fills.append((space.size, size, node.zero))
            space.size += size
        places.append((free[0] if free else space.size - size, node))
        space.tensors[node] = Placed(layout, places[-1][0] + inner, places[-1][0])
    for node, layout, start, _ in plain:
        space.tensors[node] = Placed(layout, space.size + start, space.size + start)
    space.size += max((end for *_, end in plain), default=0) + edge
    return space


def _borders(groups: Sequence[Group]) -> dict[Node, Array]:
    """[before and after, height and width] for each tensor."""
    borders: dict[Node, Array] = defaultdict(lambda: np.array(NO_BORDER))
    for group in groups:
        if (node := group.core) and node.core:
            x, result = node.inputs[0], group.result
            borders[x] = np.maximum(borders[x], node.core.reach(x.shape))
            borders[result] = np.maximum(borders[result], node.core.overhang(result.shape))
    return borders


def _arrange(node: Node, border: Array, height: int) -> tuple[Layout, int, int]:
    """The layout, the bytes before its first element, and all its bytes."""
    (channels, _, width), item = node.shape, np.dtype(node.dtype).itemsize
    (top, left), (bottom, right) = border.tolist()

    def spread(stride: int, aliasing: int) -> int:
        return stride + LINE // item * (stride * item % aliasing == 0)

    slides = border.any()
    pixel = spread(round_up(channels, LANES), _ALIASING // 4 if slides else _ALIASING)
    pixel = channels if node.narrow else pixel
    row = spread((left + width + right) * pixel, _ALIASING) if slides else width * pixel
    size = round_up((top + height + bottom) * row * item, LINE)
    return Layout(node.shape, (1, row, pixel), node.dtype), (top * row + left * pixel) * item, size
