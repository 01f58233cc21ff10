"""Choose the values at which parity is checked, and name them as the user's modules are named."""

import ast
from itertools import count

import onnx_ir as ir

from polu_export.graph.layers import LAYERS_KEY, Layer, encode_layers
from polu_export.graph.operators import WEIGHTED
from polu_export.graph.tools import constant
from polu_export.util.arrays import INPUT, OUTPUT
from polu_ops import OP_TYPE

_ACTIVATIONS = {OP_TYPE, "Relu", "LeakyRelu", "PRelu", "Elu"}
_POOLS = {"MaxPool", "AveragePool", "GlobalAveragePool"}
# The name of the user's network inside the wrapper that adds `--mean` and `--std`.
WRAPPED = "wrapped_network"


def module_paths(graph: ir.Graph) -> dict[str, str]:
    """The torch module that made each value, as the exporter recorded it."""
    paths = {}
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(scopes) >= 2:
            paths[str(node.outputs[0].name)] = str(scopes[-2]).removeprefix(WRAPPED).lstrip(".")
    return paths


def name_layers(model: ir.Model, paths: dict[str, str], known: set[str]) -> dict[str, str]:
    """Record the layers in the model. Gives each one's former name, which is one of `known`."""
    graph = model.graph
    anchors = [node for node in graph if node.op_type in WEIGHTED | _ACTIVATIONS | _POOLS]
    edges = {value for node in anchors for value in (node.inputs[0], node.outputs[0])}
    taken = {value.name for node in graph for value in node.outputs} | {*graph.initializers, INPUT}
    layers, former = [], {}
    for node in graph:
        value = node.outputs[0]
        if value.is_graph_output():
            continue
        if value in edges and value.name in known and _is_tensor(value) and not _is_fixed(node):
            name = _module_name(node, paths.get(str(value.name), ""))
            if not name or name in taken or name == OUTPUT:
                stem = f"{name}.{node.op_type.lower()}".lstrip(".")
                name = next(n for i in count(1) if (n := f"{stem}{i}") not in taken)
            taken.add(name)
            former[name], value.name, node.name = str(value.name), name, name
            kind = node.op_type
            layers.append(Layer(name, activation=kind in _ACTIVATIONS, weighted=kind in WEIGHTED))
    model.metadata_props[LAYERS_KEY] = encode_layers([*layers, Layer(OUTPUT)])
    return former


def _is_tensor(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and len(value.shape or ()) >= 2


def _is_fixed(node: ir.Node) -> bool:
    return all(value is None or constant(value) is not None for value in node.inputs)


def _module_name(node: ir.Node, path: str) -> str:
    # A convolution with batch norm folded in is better known by its weights than by the norm.
    weight = node.inputs[1] if node.op_type in WEIGHTED and node.inputs[1:] else None
    if weight and weight.name and weight.name.endswith(".weight"):
        path = weight.name.removesuffix(".weight")
    return path.removeprefix(WRAPPED).lstrip(".")
