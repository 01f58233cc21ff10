"""An ONNX network with float32, channels first, in front of it and one output behind it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from polu_export.errors import PoluError, explained
from polu_export.frontend.facts import Facts
from polu_export.frontend.networks import Network
from polu_export.frontend.outputs import choose_output, is_vector
from polu_export.graph.protos import cut, needed_nodes
from polu_export.graph.tools import TO_CHANNELS_LAST
from polu_export.runtime.backends.onnx import Session
from polu_export.util.arrays import Array, per_channel

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_INTEGERS = (TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64)


def is_channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[2] in (1, 3) and shape[0] not in (1, 3)


def _prepend(graph: onnx.GraphProto, op_type: str, *constants: Any, **attributes: Any) -> None:
    """Put a node between the graph's input and its consumers."""
    former = graph.input[0].name
    name = graph.input[0].name = f"preprocess.before_{len(graph.node)}"
    names = [f"{name}.{i}" for i in range(len(constants))]
    graph.initializer.extend(map(numpy_helper.from_array, constants, names))
    graph.node.insert(0, helper.make_node(op_type, [name, *names], [former], **attributes))


def take_floats(model: onnx.ModelProto) -> bool:
    """Make the graph float32. True if it took bytes, which now come as 0 to 1."""
    graph = model.graph
    kind = graph.input[0].type.tensor_type.elem_type
    if kind not in (TensorProto.FLOAT, TensorProto.UINT8, *_OTHER_FLOATS, *_INTEGERS):
        raise ValueError(f"it takes {TensorProto.DataType.Name(kind)}, not numbers")
    # In a float32 graph, a cast to another float is meant: only stored weights are widened.
    if kind in _OTHER_FLOATS or any(t.data_type in _OTHER_FLOATS for t in graph.initializer):
        _widen(graph)
    graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT
    if kind in _INTEGERS:  # Whole numbers of a scale that only --mean and --std can tell.
        _prepend(graph, "Cast", to=kind)
        if kind == TensorProto.INT8:
            _prepend(graph, "Clip", np.array(-128, np.float32), np.array(127, np.float32))
        _prepend(graph, "Round")
    if kind != TensorProto.UINT8:
        return False
    values, casts_only = {graph.input[0].name}, True
    for node in graph.node:
        if values & set(node.input):
            values |= set(node.output) if node.op_type in ("Transpose", "Identity") else set()
            casts_only &= node.op_type in ("Transpose", "Identity", "Cast", "Shape")
    if not casts_only:  # It computes with the bytes themselves.
        _prepend(graph, "QuantizeLinear", np.array(1, np.float32))
    _prepend(graph, "Mul", np.array(255, np.float32))
    return True


def _widen(graph: onnx.GraphProto) -> None:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(a.t for a in attributes if a.HasField("t"))]:
        if tensor.data_type in _OTHER_FLOATS:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
        for inner in [attribute.g] if attribute.HasField("g") else ():
            _widen(inner)
    del graph.value_info[:]
    for value in graph.output:
        if value.type.tensor_type.elem_type in _OTHER_FLOATS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def take_channels_first(model: onnx.ModelProto) -> None:
    _prepend(model.graph, "Transpose", perm=TO_CHANNELS_LAST)
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims.insert(1, dims.pop())


def adapt(model: onnx.ModelProto, own: Network, facts: Facts) -> bool:
    """False if its output is whole numbers that stand for nothing else."""
    assert facts.shape
    graph, rank = model.graph, len(facts.shape) + 1
    if own.needs_swap(facts):
        _prepend(graph, "Gather", np.array([2, 1, 0]), axis=1)
    if facts.mean and facts.std and not own.standardizes:
        _prepend(graph, "Div", per_channel(np.array(facts.std, np.float32), rank))
        _prepend(graph, "Sub", per_channel(np.array(facts.mean, np.float32), rank))
    del graph.value_info[:]
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    dims = graph.input[0].type.tensor_type.shape.dim
    if not dims:
        dims.extend(onnx.TensorShapeProto.Dimension(dim_param=f"d{i}") for i in range(rank))
    _give_floats(graph)
    return _keep_one_output(model, own, facts)


def set_shape(model: onnx.ModelProto, dims: Sequence[int | str]) -> None:
    value = model.graph.input[0]
    value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, dims))


def _give_floats(graph: onnx.GraphProto) -> None:
    """A quantised output becomes what it stands for, and a list of maps the row that fills it."""
    makers = {name: node for node in graph.node for name in node.output}
    for value in graph.output:
        node = makers.get(value.name)
        while node and node.op_type in ("Identity", "Reshape", "Flatten", "Squeeze", "Transpose"):
            node = makers.get(node.input[0])
        if node and node.op_type == "ZipMap":
            value.CopyFrom(onnx.ValueInfoProto(name=node.input[0]))
        elif node and (at := _output_scale(node)) is not None:
            inputs = [value.name, *node.input[at : at + 2]]
            value.CopyFrom(onnx.ValueInfoProto(name=f"{value.name}.real"))
            graph.node.append(helper.make_node("DequantizeLinear", inputs, [value.name]))


def _output_scale(node: onnx.NodeProto) -> int | None:
    """Where among its inputs an operator that gives codes has their scale and zero point."""
    if node.op_type == "QGemm":
        return 7 if node.input[7:] else None
    if not node.op_type.startswith(("QLinear", "QuantizeLinear")):
        return None
    first = {"QuantizeLinear": 1, "QLinearConcat": 0, "QLinearConv": 6, "QLinearMatMul": 6}
    return first.get(node.op_type, len(node.input) - 2)


def _keep_one_output(model: onnx.ModelProto, own: Network, facts: Facts) -> bool:
    assert facts.shape
    graph, x = model.graph, np.full((own.batch or 2, *facts.shape), 0.5, np.float32)
    with explained(f"the network does not run on an input of {list(facts.shape)}"):
        session = Session(model.SerializeToString(), level="none", once=True)
        found = session.run({graph.input[0].name: x}, session.outputs)
    kinds = {name: v.dtype.kind for name, v in found.items() if isinstance(v, np.ndarray)}
    wanted = "f" if "f" in kinds.values() else "iub"
    shapes = {name: found[name].shape[1:] for name in kinds if kinds[name] in wanted}

    def feeds(one: str, other: str) -> bool:
        return any(one in node.output for node in needed_nodes(graph, [other]))

    key = facts.output_key
    name = choose_output(shapes, f"{key}.real" if f"{key}.real" in shapes else key, feeds)
    output = found[name]
    if output.shape[:1] != x.shape[:1]:
        raise PoluError(f"the network gives {list(output.shape)} for a batch of {len(x)}")
    if output.dtype != np.float32:
        cast = helper.make_node("Cast", [name], [name := f"{name}.float"], to=TensorProto.FLOAT)
        graph.node.append(cast)
    if is_vector(output.shape[1:]) and output.ndim != 2:
        rows = numpy_helper.from_array(np.array([-1, output[0].size]), f"{name}.shape")
        graph.initializer.append(rows)
        graph.node.append(helper.make_node("Reshape", [name, rows.name], [name := f"{name}.rows"]))
    needed = needed_nodes(graph, [name])
    del graph.output[:], graph.node[:]
    graph.node.extend(needed)
    graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    return wanted == "f"


def observe_shapes(model: onnx.ModelProto, examples: Sequence[Array]) -> None:
    """Record each value's type and shape by running the graph. What differs between runs is free.

    ONNX cannot infer them past an operator that only onnxruntime knows.
    """
    graph, names = model.graph, [n for node in model.graph.node for n in node.output if n]
    runs = []
    for x in examples:
        content, inputs = cut(model, names, {graph.input[0].name: x})
        found = Session(content, level="none", once=True).run(inputs, names)
        runs.append({n: (v.dtype, v.shape) for n, v in found.items() if isinstance(v, np.ndarray)})
    outputs, batches = {value.name: value for value in graph.output}, tuple(map(len, examples))
    for name, (dtype, _) in runs[0].items():
        axes = zip(*(run[name][1] for run in runs), strict=False)
        dims = [s[0] if len({*s}) == 1 else "batch" if s == batches else None for s in axes]
        info = helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dims)
        (outputs[name] if name in outputs else graph.value_info.add()).CopyFrom(info)
