"""Find PoLU in a graph, however it is spelled.

No list of patterns could hold every spelling. Instead, each element-wise region around a power
is run on probe values from 1e-37 to 1e12, and becomes `polu::PoLU` if it gives PoLU's answers.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from polu_export.errors import PoluError
from polu_export.graph.tools import channel_values, constant, producer, serialize
from polu_export.runtime.backends.onnx import Session
from polu_export.util.arrays import Array, per_channel
from polu_ops import VARIANTS, Variant, reference
from polu_ops.function import make_node

_POWERS = {"Pow", "Sqrt", "Log"}
_ELEMENTWISE = _POWERS | {
    "Abs", "Add", "And", "Cast", "Clip", "Div", "Equal", "Exp", "Greater", "GreaterOrEqual",
    "Identity", "LeakyRelu", "Less", "LessOrEqual", "Max", "Min", "Mul", "Neg", "Not", "Or",
    "Reciprocal", "Relu", "Sign", "Sub", "Sum", "Where",
}  # fmt: skip
_MAX_REGION = 40
_SIZES = np.logspace(-37, 12, 197, dtype=np.float32)
_PROBES = np.concatenate([-_SIZES, _SIZES, np.zeros(1, np.float32)])[:, None]


@dataclass(frozen=True)
class _Trial:
    """What the region that begins at `start` gives at `end`, as [probes, channels]."""

    start: ir.Value
    end: ir.Value
    answers: Array
    constants: list[Array]
    axis: int


def recognize(model: ir.Model) -> list[ir.Value]:
    """Replace each PoLU with one node. Gives the outputs of near misses, which are left alone."""
    near_misses = []
    order = {node: i for i, node in enumerate(model.graph)}
    for power in [n for n in order if n.op_type in _POWERS and _fixed(n.inputs[0]) is None]:
        near = None
        for trial in _trials(power, order, model.opset_imports[""]):
            if found := _identify(trial):
                _replace(model.graph, trial, *found)
                break
            if _resembles(trial):
                near = near or trial.end
        else:
            near_misses += [near] if near and near not in near_misses else []
    return near_misses


def _fixed(value: ir.Value | None) -> Array | None:
    """A constant, also behind `zeros_like` or `expand_as`."""
    node = value and value.producer()
    if node and node.op_type == "Expand":
        return _fixed(node.inputs[0])
    if node and node.op_type == "ConstantOfShape":
        fill = node.attributes.get("value")
        return fill.as_tensor().numpy() if fill else np.zeros(1, np.float32)
    return constant(value)


def _trials(power: ir.Node, order: dict[ir.Node, int], opset: int) -> Iterator[_Trial]:
    starts = [power.inputs[0]]
    for start in starts:  # Breadth first, away from the power.
        if start is None or _fixed(start) is not None or len(starts) > _MAX_REGION:
            continue
        node = start.producer()
        if node and node.op_type in _ELEMENTWISE:
            starts += [value for value in dict.fromkeys(node.inputs) if value not in starts]
        if start.dtype == ir.DataType.FLOAT and start.shape and len(start.shape) >= 2:
            regions = {a: _region(start, a, order) for a in sorted({1, len(start.shape) - 1})}
            axis = max(regions, key=lambda a: len(regions[a]))
            if power in regions[axis]:
                yield from _probe(start, regions[axis], power, axis, opset)


def _region(start: ir.Value, axis: int, order: dict[ir.Node, int]) -> list[ir.Node]:
    """The element-wise nodes that depend on nothing but `start` and constants along `axis`."""
    values, rank = [start], len(start.shape or ())
    nodes: list[ir.Node] = []
    for value in values:
        for node in value.consumers():
            if node in nodes or node not in order or node.op_type not in _ELEMENTWISE:
                continue
            others = (v for v in node.inputs if v is not None and v not in values)
            if len(nodes) < _MAX_REGION and all(
                channel_values(_fixed(v), rank, axis) is not None for v in others
            ):
                nodes.append(node)
                values.append(node.outputs[0])
    return sorted(nodes, key=order.__getitem__)


def _probe(
    start: ir.Value, region: list[ir.Node], power: ir.Node, axis: int, opset: int
) -> Iterator[_Trial]:
    assert start.shape is not None
    x = ir.val("x", ir.DataType.FLOAT)
    tape, copies = ir.tape.Tape(), {start: x}
    constants: list[Array] = []
    after: list[ir.Value] = []
    for node in region:
        for value in node.inputs:
            if value is not None and value not in copies:
                row = channel_values(_fixed(value), len(start.shape), axis)
                assert row is not None
                constants.append(row)
                tensor = ir.tensor(row.reshape(()) if row.size == 1 else row)
                copies[value] = tape.op("Constant", [], {"value": tensor})
        inputs = [value and copies[value] for value in node.inputs]
        copies[node.outputs[0]] = tape.op(node.op_type, inputs, dict(node.attributes))
        if node is power or any(value in after for value in node.inputs):
            after.append(node.outputs[0])
    ends = [value for value in after if value.dtype in (ir.DataType.FLOAT, None)]
    graph = ir.Graph([x], [copies[v] for v in ends], nodes=tape.nodes, opset_imports={"": opset})
    session = Session(serialize(ir.Model(graph, ir_version=8)), threads=1, level="none")
    channels = max(map(len, constants), default=1)
    answers = session.run({"x": _PROBES.repeat(channels, axis=1)}, session.outputs).values()
    same_shapes = (v.shape is None or v.shape[1:] == start.shape[1:] for v in ends)
    for end, answer, same in zip(ends, answers, same_shapes, strict=True):
        if same:
            yield _Trial(start, end, answer, constants, axis)


def _identify(trial: _Trial) -> tuple[Array, Variant] | None:
    candidates = [c for c in trial.constants if c.dtype != bool] + [
        np.array([0.5]),
        np.array([0.25]),
    ]
    with np.errstate(all="ignore"):
        for exponent in candidates:
            # Spellings differ, harmlessly, where the unused branch overflows.
            usable = np.abs(_PROBES).astype(np.float64) ** exponent < 1e37
            for variant in VARIANTS:
                expected = reference.polu(_PROBES, exponent, variant)
                if (np.isclose(trial.answers, expected, rtol=2e-5, atol=1e-37) | ~usable).all():
                    return exponent.astype(np.float32), variant
    return None


def _resembles(trial: _Trial) -> bool:
    """Whether the region has slope 1 above zero, and is neither flat nor the same below it."""
    ordinary = (np.abs(_PROBES[:, 0]) > 0.1) & (np.abs(_PROBES[:, 0]) < 10)
    above, below = ordinary & (_PROBES[:, 0] > 0), ordinary & (_PROBES[:, 0] < 0)
    with np.errstate(all="ignore"):
        straight = np.ptp(trial.answers[above] - _PROBES[above], axis=0).max() < 1e-2
        return bool(straight and np.ptp(trial.answers[below], axis=0).max() > 1e-3)


def _replace(graph: ir.Graph, trial: _Trial, exponent: Array, variant: Variant) -> None:
    if not (exponent > 0).all():
        raise PoluError(f"a PoLU has the exponent {exponent.min():g}: an exponent must be above 0")
    assert trial.start.shape is not None
    tensor = ir.tensor(per_channel(exponent, len(trial.start.shape) + 1 - trial.axis))
    holder = ir.node("Constant", [], {"value": tensor})
    node = make_node(trial.start, holder.outputs[0], variant)
    trial.end.type, trial.end.shape = trial.start.type, trial.start.shape
    old = producer(trial.end)
    ir.convenience.replace_nodes_and_values(
        graph, old, [old], [holder, node], [trial.end], node.outputs
    )
