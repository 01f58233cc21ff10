"""Steps that take turns, a band of rows at a time, so that large tensors stay in a core's cache.

A tensor that only the steps of its own run read is **passing**: just the rows that a band needs
are ever in memory, and those that the next band needs too are moved to the top.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from polu_export.compiler.native.fusion import Group
from polu_export.compiler.native.nodes import Node
from polu_export.compiler.native.specs import CACHE, LANES, round_up

_LEAST_ROWS = 4
_ROOM = CACHE * 5 // 8  # for a band and its weights


@dataclass
class Run:
    groups: list[Group]
    # The rows of each group's result that each band computes.
    rows: dict[Group, list[range]] = field(default_factory=dict)
    # The rows of each passing tensor that are in memory in each band, with those of its border.
    held: dict[Node, list[range]] = field(default_factory=dict)


def size_of(node: Node) -> int:
    """In bytes."""
    if node.array is not None:
        return node.array.nbytes
    channels = node.shape[0] if node.narrow else round_up(node.shape[0], LANES)
    return channels * math.prod(node.shape[1:]) * np.dtype(node.dtype).itemsize


def plan_runs(groups: Sequence[Group]) -> list[Run]:
    """Neighbours are joined at the largest tensors first, while their weights fit in cache."""
    runs = [[group] for group in groups]
    for group in sorted(groups[:-2], key=lambda group: -size_of(group.result)):
        if size_of(group.result) < CACHE // 2:
            break
        first = next(i for i, run in enumerate(runs) if group in run)
        last = max(i for i, run in enumerate(runs) if any(group.result in g.reads for g in run))
        near = next(i for i in range(last + 1) if any(group.result in g.reads for g in runs[i]))
        for end in (last, near):
            joined = [each for run in runs[first : end + 1] for each in run]
            if groups[-1] not in joined and _can_take_turns(joined) and _kept(joined) <= _ROOM:
                runs[first : end + 1] = [joined]
                break
    return [_divide(run, groups) for run in runs]


def reads(group: Group, rows: range) -> Iterator[tuple[Node, range]]:
    """The rows that these rows of the result need, of each tensor that is not read whole."""
    beside = [x for node in group.tail for x in node.inputs if x not in group.members]
    if group.core and group.core.core:
        (source, *others), core = group.core.inputs, group.core.core
        band = core.band(rows)
        assert band
        yield source, band[1]
        beside += others if core.first else []
    yield from ((x, rows) for x in beside if x.shape[1] > 1)


def _can_take_turns(groups: Sequence[Group]) -> bool:
    cores = (group.core.core for group in groups if group.core and group.core.core)
    return (
        all(group.result.shape[1] >= 2 * _LEAST_ROWS for group in groups)
        and all(core.band(range(1)) for core in cores)
        and _read_whole(groups).isdisjoint(group.result for group in groups)
    )


def _read_whole(groups: Sequence[Group]) -> set[Node]:
    return {x for group in groups for x in group.reads - dict(reads(group, range(1))).keys()}


def _kept(groups: Sequence[Group]) -> int:
    """The bytes that every band reads."""
    return sum(map(size_of, _read_whole(groups)))


def _divide(groups: list[Group], every: Sequence[Group]) -> Run:
    if len(groups) == 1:
        return Run(groups, {groups[0]: [range(groups[0].result.shape[1])]})
    tensors = {group.result for group in groups}
    tensors |= {x for group in groups for x, _ in reads(group, range(1))}
    height, grain = groups[-1].result.shape[1], _grain(groups[-1])
    room = max(_ROOM - _kept(groups), CACHE // 4)
    most = max(_LEAST_ROWS, height * room // sum(map(size_of, tensors)))
    choices = range(round_up(-(-most // 2), grain), most + grain, grain)
    # Bands of one height share their kernels.
    size = max(choices, key=lambda n: (height % n == 0, n % 2 == 0, n))
    count, run = -(-height // size), Run(groups)
    needs: dict[Node, list[list[range]]] = {x: [[] for _ in range(count)] for x in tensors}
    outside = {x for group in every if group not in groups for x in group.reads}
    for group in reversed(groups):
        node, ends = group.result, [0]
        total = node.shape[1]
        for band, wanted in enumerate(needs[node][:-1]):
            end = max((r.stop for r in wanted), default=total * size * (band + 1) // height)
            ends.append(min(total, max(ends[-1], round_up(end, _grain(group)))))
        run.rows[group] = [range(*pair) for pair in zip(ends, [*ends[1:], total], strict=True)]
        for band, rows in enumerate(run.rows[group]):
            for x, needed in reads(group, rows) if rows.start < total else ():
                needs[x][band].append(needed if rows else range(needed.start, needed.start))
        if node not in outside:
            core = group.core and group.core.core
            over = core.overhang(node.shape)[1][0] if core else 0
            run.held[node] = [
                range(
                    min(r.start for r in [rows, *wanted]),
                    max([rows.stop + over * (rows.stop == total), *(r.stop for r in wanted)]),
                )
                for rows, wanted in zip(run.rows[group], needs[node], strict=True)
            ]
    return run


def _grain(group: Group) -> int:
    return group.core.core.grain if group.core and group.core.core else 1
