"""`model.fp16.onnx`: the network in half precision, for GPUs.

Products compute in float16, and so does what follows them, up to an operator that needs more
range or digits: PoLU, a sum along an axis, a root. onnxruntime's CPU provider computes most of it
in float32 anyway, so the gate would not see an overflow. Each value's range is measured instead.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace
from onnxscript import TapeBuilder

from polu_export.compiler.fast import LOWERING, SHARED, UNMASKED
from polu_export.compiler.job import Built, Job
from polu_export.data.synthetic import synthetic_inputs
from polu_export.graph.layers import HALF_STEP, LAYERS_KEY, decode_layers, encode_layers
from polu_export.graph.operators import WEIGHTED
from polu_export.graph.rules import Step, transformed
from polu_export.graph.tools import constant, literal, reshape, serialize, tidy
from polu_export.package.artifacts import Artifact
from polu_export.runtime.backends.onnx import Session
from polu_export.util.arrays import Array, Floats

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LARGEST = 2.0**15  # A stored tensor is scaled to reach this, by a power of two, which is exact.
# For a tensor's largest value: float16 then has all its digits, and room for eight times as much.
_LEAST, _MOST = 2.0**-10, 2.0**13
_REAL_INPUTS = 32
# These lose no more than a rounding. The norm and the softmax keep their sums in float32.
_FOLLOWING = {
    "Add", "AveragePool", "Clip", "Concat", "Div", "Erf", "Expand", "Flatten", "Gather", "Gelu",
    "HardSigmoid", "HardSwish", "LayerNormalization", "LeakyRelu", "MaxPool", "Mul", "PRelu", "Pad",
    "Relu", "Reshape", "Shape", "Sigmoid", "Slice", "Softmax", "Split", "Squeeze", "Sub", "Tanh",
    "Transpose", "Unsqueeze",
}  # fmt: skip


def halved(op: Any, values: Array) -> Any:
    """A constant that is stored in float16."""
    exponent = np.frexp(np.abs(values).max(initial=0) / _LARGEST)[1].clip(-100, 100)
    halves = literal(op, np.ldexp(values, -exponent), np.float16)
    return op.Mul(op.Cast(halves, to=ir.DataType.FLOAT), literal(op, 2.0**exponent))


def store_in_half(model: ir.Model, op_types: Collection[str], least: int = 0) -> None:
    """The constant operands of these operators that have at least `least` values."""
    for node in [node for node in model.graph if node.op_type in op_types]:
        for value in node.inputs[:2]:
            weights = constant(value)
            if (
                value
                and weights is not None
                and weights.dtype == np.float32
                and weights.size >= least
            ):
                op: Any = TapeBuilder()
                widened = halved(op, weights)
                model.graph[0].prepend(op.nodes)
                value.replace_all_uses_with(widened)


def _extents(model: ir.Model, batches: Iterable[Floats]) -> dict[str | None, float]:
    """The largest size of each float32 value that is computed."""
    graph = (model := model.clone()).graph
    values = _floats([*graph.inputs, *_outputs(graph)])
    op: Any = TapeBuilder()
    sizes = [reshape(op, op.ReduceMax(op.Abs(value)), 1) for value in values]
    graph.outputs[:] = [op.Concat(*sizes, axis=0)]
    for i, node in enumerate(op.nodes):
        node.name = node.outputs[0].name = f"@extent{i}"
    graph.extend(op.nodes)
    session = Session(serialize(model), level="none", once=True)
    found = np.max([session(x[None]) for batch in batches for x in batch], axis=0)
    return dict(zip((value.name for value in values), found.tolist(), strict=True))


def _in_half(graph: ir.Graph, extents: Mapping[str | None, float]) -> set[ir.Node]:
    def fits(value: ir.Value, is_bias: bool) -> bool:
        held = constant(value)
        size = extents[value.name] if held is None else np.abs(held).max(initial=0)
        return bool(size <= _MOST and (size >= _LEAST or is_bias or not size))

    chosen: set[ir.Node] = set()
    for node in graph:
        weighted, given = node.op_type in WEIGHTED, _floats(node.inputs)
        computed = [value.producer() in chosen for value in given if constant(value) is None]
        follows = node.op_type in _FOLLOWING and computed and all(computed)
        known = all(value.dtype for value in (*node.inputs, *node.outputs) if value and value.name)
        if given and known and not node.domain and (weighted or follows):
            bias = node.inputs[2:] if weighted or node.op_type == "LayerNormalization" else ()
            if all(fits(value, value in bias) for value in (*given, *_floats(node.outputs))):
                chosen.add(node)
    return chosen


def _floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value and value.dtype == _FLOAT]


def _convert(graph: ir.Graph, nodes: Collection[ir.Node]) -> None:
    """These nodes take and give float16. A value keeps its name, unless the graph gives it."""
    made = {value for node in nodes for value in _floats(node.outputs)}
    for value in _floats([*graph.inputs, *graph.initializers.values(), *_outputs(graph)]):
        # Those that read it in the other type.
        uses = [use for use in value.uses() if (use.node in nodes) != (value in made)]
        is_output = value in made and value.is_graph_output()
        if value in made:
            value.type = ir.TensorType(_HALF)
        if not (uses or is_output):
            continue
        op, held, to = cast(Any, TapeBuilder()), constant(value), _FLOAT if value in made else _HALF
        other = op.Cast(value, to=to) if held is None else literal(op, held, np.float16)
        other.name, other.type, other.shape = f"{value.name}@{to}", ir.TensorType(to), value.shape
        if producer := value.producer():
            producer.append(op.nodes)
        else:
            graph[0].prepend(op.nodes)
        for node, index in uses:
            node.replace_input_with(index, other)
        if is_output:
            other.name, value.name = value.name, f"{value.name}@{_HALF}"
            graph.outputs[graph.outputs.index(value)] = other


def _outputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for node in graph for value in node.outputs]


def halve(model: ir.Model, batches: Iterable[Floats]) -> ir.Model:
    """`batches` are inputs, on which each value's range is measured."""
    model = transformed(model, [*SHARED, *UNMASKED, tidy])
    _convert(model.graph, _in_half(model.graph, _extents(model, batches)))
    layers = decode_layers(model.metadata_props.get(LAYERS_KEY, "[]"))
    model.metadata_props[LAYERS_KEY] = encode_layers([replace(x, step=HALF_STEP) for x in layers])
    return transformed(model, [Step(partial(store_in_half, op_types=WEIGHTED)), LOWERING, tidy])


def build(job: Job, artifact: Artifact) -> Built:
    made_up = synthetic_inputs(job.contract.shape)
    extremes = np.stack([made_up[0] * 0, made_up[0] * 0 + 1, made_up[0].round()])
    batches = chain([made_up, extremes], job.budget.first(_REAL_INPUTS) if job.budget else ())
    return job.judged(artifact, Built(job.finish(halve(job.model, batches))))
