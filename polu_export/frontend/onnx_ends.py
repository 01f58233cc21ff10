"""An ONNX network with float32, channels first, in front of it and one output behind it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from polu_export.errors import PoluError, explained
from polu_export.frontend.outputs import choose_output, is_vector
from polu_export.frontend.source import Source
from polu_export.graph.protos import needed_nodes
from polu_export.graph.tools import TO_CHANNELS_LAST
from polu_export.runtime.backends.onnx import Session
from polu_export.util.arrays import per_channel

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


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
    if kind not in (TensorProto.FLOAT, TensorProto.UINT8, *_OTHER_FLOATS):
        raise ValueError(f"it takes {TensorProto.DataType.Name(kind)}, not floats or uint8")
    # In a float32 graph, a cast to another float is meant: only stored weights are widened.
    if kind != TensorProto.FLOAT or any(t.data_type in _OTHER_FLOATS for t in graph.initializer):
        _widen(graph)
    graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT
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


def adapt(model: onnx.ModelProto, source: Source) -> None:
    assert source.shape
    graph, rank = model.graph, len(source.shape) + 1
    if source.mean and source.std and not source.standardizes:
        _prepend(graph, "Div", per_channel(np.array(source.std, np.float32), rank))
        _prepend(graph, "Sub", per_channel(np.array(source.mean, np.float32), rank))
    del graph.value_info[:]
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    dims = graph.input[0].type.tensor_type.shape.dim
    if not dims:
        dims.extend(onnx.TensorShapeProto.Dimension(dim_param=f"d{i}") for i in range(rank))
    _keep_one_output(model, source)


def set_shape(model: onnx.ModelProto, dims: Sequence[int | str]) -> None:
    value = model.graph.input[0]
    value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, dims))


def _keep_one_output(model: onnx.ModelProto, source: Source) -> None:
    assert source.shape
    graph, x = model.graph, np.full((source.batch or 2, *source.shape), 0.5, np.float32)
    with explained(f"the network does not run on an input of {list(source.shape)}"):
        session = Session(model.SerializeToString(), level="none", once=True)
        found = session.run({graph.input[0].name: x}, session.outputs)
    shapes = {n: v.shape[1:] for n, v in found.items() if getattr(v, "dtype", 0) == np.float32}

    def feeds(one: str, other: str) -> bool:
        return any(one in node.output for node in needed_nodes(graph, [other]))

    name = choose_output(shapes, source.output_key, feeds)
    if found[name].shape[:1] != x.shape[:1]:
        raise PoluError(f"the network gives {list(found[name].shape)} for a batch of {len(x)}")
    if is_vector(shapes[name]) and len(shapes[name]) != 1:
        rows = numpy_helper.from_array(np.array([-1, math.prod(shapes[name])]), f"{name}.shape")
        graph.initializer.append(rows)
        graph.node.append(helper.make_node("Reshape", [name, rows.name], [name := f"{name}.rows"]))
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
