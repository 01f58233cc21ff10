"""A source as an ONNX graph, and as the reference that every file is then held to."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from polu_export.data.synthetic import synthetic_inputs
from polu_export.errors import explained
from polu_export.frontend.canonical import OPSET, Canonical, canonicalize
from polu_export.frontend.running import contract_of, in_batches, source_runner
from polu_export.frontend.source import Source
from polu_export.package.manifest import Contract
from polu_export.parity.gate import Reference
from polu_export.parity.layers import LayerReference, graph_reference
from polu_export.util.arrays import OUTPUT, Floats
from polu_export.util.quiet import quiet


@dataclass(frozen=True)
class Traced:
    canonical: Canonical
    contract: Contract
    reference: Reference
    program: ExportedProgram | None = None


def example_for(source: Source) -> torch.Tensor:
    assert source.shape
    # Exporters take a batch of 1 to be fixed.
    return torch.tensor(
        np.resize(synthetic_inputs(source.shape), (source.batch or 2, *source.shape))
    )


def trace(source: Source) -> Traced:
    run = source_runner(source)
    contract = contract_of(source, run)
    network, example = source.network, example_for(source)
    program = None
    with quiet(), explained("cannot export the network"), torch.no_grad():
        if isinstance(network, onnx.ModelProto):
            canonical, layers = _from_graph(network)
        elif any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
            canonical, layers = _from_graph(_export_script(network, example))
        else:
            free = None if source.batch else ({0: Dim.AUTO},)
            program = torch.export.export(network, (example,), dynamic_shapes=free)
            canonical, layers = _from_program(program)
    if source.batch:
        layers = in_batches(layers, source.batch)
    name = "torch" if isinstance(network, nn.Module) else "the source ONNX file"
    return Traced(canonical, contract, Reference(name, run, layers), program)


def _from_graph(plain: onnx.ModelProto) -> tuple[Canonical, LayerReference]:
    content = plain.SerializeToString()
    canonical = canonicalize(onnx.load_from_string(content))
    names = canonical.former_names | {OUTPUT: plain.graph.output[0].name}
    return canonical, graph_reference(content, names)


def _export_script(network: nn.Module, example: torch.Tensor) -> onnx.ModelProto:
    """Only the older exporter reads TorchScript."""
    buffer: Any = io.BytesIO()
    torch.onnx.export(
        torch.jit.trace(network.eval(), example, check_trace=False),
        (example,),
        buffer,
        dynamo=False,
        opset_version=OPSET,
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
    )
    return onnx.load_from_string(buffer.getvalue())


def _from_program(program: ExportedProgram) -> tuple[Canonical, LayerReference]:
    _float_bounds(program)
    # Unoptimised, each ONNX value has the name of the torch node that it stands for.
    try:
        exported = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
    except torch.onnx.OnnxExporterError as error:  # Its own text is advice on filing a bug.
        raise (error.__cause__ or error) from None
    assert exported and exported.exported_program
    module: Any = exported.exported_program.module(check_guards=False)
    canonical = canonicalize(
        ir.to_proto(exported.model), {node.name for node in module.graph.nodes}
    )

    @torch.no_grad()
    def layers(x: Floats, given: Mapping[str, Floats]) -> dict[str, Floats]:
        ours = {former: name for name, former in canonical.former_names.items() if name in given}
        found = {}

        class Forced(torch.fx.Interpreter):
            def run_node(self, node: torch.fx.Node) -> Any:
                value = super().run_node(node)
                if (name := ours.get(node.name)) is None:
                    return value
                found[name] = value.numpy()
                return torch.tensor(given[name]) if given[name].shape == value.shape else value

        found[OUTPUT] = Forced(module).run(torch.tensor(x)).numpy()
        return found

    return canonical, layers


def _float_bounds(program: ExportedProgram) -> None:
    """The exporter fails on `clamp(0.1, 1)`, a common guard for exponents, unless 1 is a float."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.clamp.default):
        if node.meta["val"].is_floating_point():
            node.args = tuple(float(arg) if isinstance(arg, int) else arg for arg in node.args)
    program.graph_module.recompile()
