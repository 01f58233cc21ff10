"""Tools for ONNX files as protos, for the commands that must not load the graph library."""

import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path

import onnx

from polu_export.util.arrays import INPUT, Array
from polu_export.util.memory import LARGE

# In a file that takes bytes: the value that a file of floats would take as its input.
FLOAT_INPUT = f"{INPUT}@float"
CROP = f"{INPUT}@crop"  # In a file that takes pictures, the same for a file of bytes.


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


@contextmanager
def weights_aside(content: bytes) -> Iterator[tuple[onnx.ModelProto, str | None]]:
    """The model and, if it is large, the folder that then holds its weights in its place."""
    if len(content) < LARGE:
        yield onnx.load_from_string(content), None
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(onnx.load_from_string(content), path, save_as_external_data=True)
        yield onnx.load(path, load_external_data=False), folder


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Each after those that it reads. onnxruntime takes any order, and its own tools write any."""
    makers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        i: {makers[n] for n in _reads(node) if n in makers} for i, node in enumerate(graph.node)
    }
    if any(max(before, default=-1) > i for i, before in needs.items()):
        nodes = [graph.node[i] for i in TopologicalSorter(needs).static_order()]
        del graph.node[:]
        graph.node.extend(nodes)


def needed_nodes(
    graph: onnx.GraphProto, wanted: Iterable[str], fed: Collection[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes that compute `wanted`, in order, if every consumer is given the values in `fed`."""
    needed, nodes = set(wanted), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(
                name for name in _reads(node) if name not in fed or name not in node.input
            )
    return nodes[::-1]


def cut(
    model: onnx.ModelProto, wanted: Sequence[str], fed: Mapping[str, Array]
) -> tuple[bytes, dict[str, Array]]:
    """The part of `model` that computes `wanted` from `fed`, and the inputs that it takes."""
    part = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    graph, inputs = part.graph, {}
    graph.name = "part"
    graph.node.extend(needed_nodes(model.graph, wanted, fed))
    outside = {value.name for value in model.graph.input}
    for node in graph.node:
        for i, name in enumerate(node.input):
            if name in fed:
                node.input[i] = name if name in outside else f"{name}@given"
                inputs[node.input[i]] = fed[name]
    used = {name for node in graph.node for name in _reads(node)}
    inputs |= {name: fed[name] for name in outside & used}
    graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name in used)
    for name, value in inputs.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, value.shape))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(wanted))
    return part.SerializeToString(), inputs


def without_bytes_input(model: onnx.ModelProto) -> None:
    """Make one of our files take floats again."""
    graph = model.graph
    if prologue := needed_nodes(graph, [FLOAT_INPUT]):
        for node in prologue:
            graph.node.remove(node)
        for value in (value for value in graph.value_info if value.name == CROP):
            graph.input[0].type.CopyFrom(value.type)
        graph.input[0].name = FLOAT_INPUT
        tensor = graph.input[0].type.tensor_type
        tensor.elem_type = onnx.TensorProto.FLOAT
        tensor.shape.dim.insert(1, tensor.shape.dim.pop())
