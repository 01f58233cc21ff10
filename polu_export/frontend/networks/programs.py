"""A torch module through `torch.export`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript import opset18
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from polu_export.data.synthetic import synthetic_inputs
from polu_export.frontend.networks import Graph
from polu_export.frontend.passes import OPSET, canonicalize
from polu_export.parity.reference import LayerReference, SourceGraph
from polu_export.util.arrays import OUTPUT, Floats
from polu_ops.module import polu_layers

aten = torch.ops.aten
op: Any = opset18


def example_for(shape: tuple[int, ...], batch: int | None) -> Tensor:
    """Exporters take a batch of 1 to be fixed."""
    return torch.tensor(np.resize(synthetic_inputs(shape), (batch or 2, *shape)))


def export_program(network: nn.Module, example: Tensor, free: Sequence[int]) -> ExportedProgram:
    """The axes in `free` stay free if the network allows it."""
    shapes = (dict.fromkeys(free, Dim.AUTO),) if free else None
    with torch.no_grad():
        return torch.export.export(network, (example,), dynamic_shapes=shapes)


def fixed_batch(program: ExportedProgram) -> int | None:
    name = program.graph_signature.user_inputs[0]
    size = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape[0]
    return int(size) if isinstance(size, int) or size.node.expr.is_number else None


def program_graph(
    network: nn.Module, shape: tuple[int, ...], batch: int | None, dynamic_size: bool
) -> Graph:
    sizes = [2, 3] if dynamic_size else []
    with _without_caps(network):
        program = export_program(network, example_for(shape, batch), [0] * (not batch) + sizes)
        if fixed_batch(program) and not batch:  # A batch of 1 is the one that can be freed.
            program = export_program(network, example_for(shape, 1), sizes)
    _float_bounds(program)
    try:
        exported = torch.onnx.export(
            program,
            opset_version=OPSET,
            optimize=False,  # Each ONNX value then has the name of the node that it stands for.
            verbose=False,
            custom_translation_table={aten.adaptive_max_pool2d.default: _adaptive_max_pool},
        )
    except torch.onnx.OnnxExporterError as error:  # Its own text is advice on filing a bug.
        raise (error.__cause__ or error) from None
    assert exported and exported.exported_program
    module: Any = exported.exported_program.module(check_guards=False)
    plain = exported.model.clone()
    canonical = canonicalize(exported.model, {node.name for node in module.graph.nodes})
    names = canonical.former_names | {OUTPUT: str(plain.graph.outputs[0].name)}
    graph = SourceGraph(lambda: ir.to_proto(common.InlinePass()(plain).model), names)
    layers = _layer_reference(module, canonical.former_names)
    return Graph(canonical, layers, graph, fixed_batch(program))


@contextmanager
def _without_caps(network: nn.Module) -> Iterator[None]:
    """An ONNX file is never trained, and PoLU exports faster without the cap on its slope."""
    caps = {layer: layer.max_slope for layer in polu_layers(network)}
    try:
        for layer in caps:
            layer.max_slope = math.inf
        yield
    finally:
        for layer, cap in caps.items():
            layer.max_slope = cap


def _float_bounds(program: ExportedProgram) -> None:
    """The exporter fails on `clamp(0.1, 1)`, a common guard for exponents, unless 1 is a float."""
    for node in program.graph.find_nodes(op="call_function", target=aten.clamp.default):
        if node.meta["val"].is_floating_point():
            node.args = tuple(float(arg) if isinstance(arg, int) else arg for arg in node.args)
    program.graph_module.recompile()


def _adaptive_max_pool(x: Any, output_size: Sequence[int]) -> tuple[Any, Any]:
    """Gives no indices. The exporter's own form takes only windows of one size."""
    sizes = list(x.shape[-2:])
    if list(output_size) == [1, 1]:
        return op.GlobalMaxPool(x), op.Constant(value_int=0)
    if not any(size % count for size, count in zip(sizes, output_size, strict=True)):
        window = [size // count for size, count in zip(sizes, output_size, strict=True)]
        return op.MaxPool(x, kernel_shape=window, strides=window)[0], op.Constant(value_int=0)
    for axis, size, count in zip((-2, -1), sizes, output_size, strict=True):
        spans = ((i * size // count, math.ceil((i + 1) * size / count)) for i in range(count))
        parts = [op.ReduceMax(op.Slice(x, [start], [end], [axis]), [axis]) for start, end in spans]
        x = op.Concat(*parts, axis=axis)
    return x, op.Constant(value_int=0)


def _layer_reference(module: fx.GraphModule, former_names: Mapping[str, str]) -> LayerReference:
    named = {node.name: node for node in module.graph.nodes}
    nodes = {name: named[former] for name, former in former_names.items()}
    nodes[OUTPUT] = module.graph.output_node().all_input_nodes[0]
    for node in module.graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default  # What we feed in may lie otherwise in memory.

    @torch.no_grad()
    def layers(x: Floats, given: Mapping[str, Floats], wanted: Sequence[str]) -> list[Floats]:
        fed = {nodes[name]: value for name, value in given.items()}
        fed[module.graph.find_nodes(op="placeholder")[0]] = x
        needed = {nodes[name] for name in wanted}
        uses: dict[fx.Node, fx.Node] = {}  # the last consumer of each value
        for node in reversed(module.graph.nodes):
            for source in node.all_input_nodes if node in needed else ():
                uses.setdefault(source, node)
                if source not in fed:
                    needed.add(source)
        interpreter, found, kept = fx.Interpreter(module), {}, {nodes[name] for name in wanted}
        interpreter.env = {}
        for node in (node for node in module.graph.nodes if node in needed):
            for source in node.all_input_nodes:
                if source in fed and source not in interpreter.env:
                    interpreter.env[source] = torch.from_numpy(
                        np.require(fed[source], None, ["C", "W"])
                    )
            value = interpreter.run_node(node)
            if node not in fed:
                interpreter.env[node] = value
            if node in kept:
                found[node] = value.numpy()
            for source in node.all_input_nodes:
                if uses.get(source) is node:
                    del interpreter.env[source]
        return [found[nodes[name]] for name in wanted]

    return layers
