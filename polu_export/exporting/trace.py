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

from polu_export.arrays import OUTPUT, Floats, Runner
from polu_export.errors import PoluError, blame
from polu_export.graph.canonical import OPSET, Canonical, canonicalize
from polu_export.parity.gate import Reference
from polu_export.parity.layers import LayerReference, graph_reference
from polu_export.quiet import quiet
from polu_export.runtime.engine import Engine
from polu_export.runtime.session import open_session
from polu_export.runtime.torch_files import torch_runner
from polu_export.sources.source import Source


@dataclass(frozen=True)
class Traced:
    canonical: Canonical
    reference: Reference
    program: ExportedProgram | None = None


def source_runner(source: Source) -> Runner:
    """The network as the user gave it, at any batch size."""
    network, batch = source.network, source.batch
    if isinstance(network, nn.Module):
        run = torch_runner(network, batch)
    elif batch is None:
        return Engine(network.SerializeToString(), level="none")
    else:
        session = open_session(network.SerializeToString(), level="none")
        run = lambda x: session.run(None, {network.graph.input[0].name: x})[0]  # noqa: E731
    if batch is None:
        return run
    layers = _in_batches(lambda x, _: {OUTPUT: run(x)}, batch)
    return lambda x: layers(x, {})[OUTPUT]


def example_for(source: Source, inputs: Floats) -> torch.Tensor:
    # Exporters take a batch of 1 to be fixed.
    return torch.tensor(np.resize(inputs, (source.batch or 2, *inputs.shape[1:])))


def trace(source: Source, inputs: Floats) -> Traced:
    with quiet(), blame(f"the network does not run on an input of {list(inputs.shape[1:])}"):
        run = source_runner(source)
        _require_classifier(run, inputs[:2])
    network, example = source.network, example_for(source, inputs)
    program = None
    with quiet(), blame("cannot export the network"), torch.no_grad():
        if isinstance(network, onnx.ModelProto):
            canonical, layers = _from_graph(network)
        elif any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
            canonical, layers = _from_graph(_export_script(network, example))
        else:
            free = None if source.batch else ({0: Dim.AUTO},)
            program = torch.export.export(network, (example,), dynamic_shapes=free)
            canonical, layers = _from_program(program)
    if source.batch:
        layers = _in_batches(layers, source.batch)
    name = "torch" if isinstance(network, nn.Module) else "the source ONNX file"
    return Traced(canonical, Reference(name, run, layers), program)


def _require_classifier(run: Runner, x: Floats) -> None:
    logits = run(x)
    if logits.ndim != 2 or len(logits) != len(x):
        raise PoluError(f"the network gives {list(logits.shape)}, but logits are [batch, classes]")
    if not np.array_equal(logits, run(x), equal_nan=True):
        raise PoluError("the network gives different answers to one input: save it after .eval()")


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
    # Unoptimised, each ONNX value has the name of the torch node that it stands for.
    exported = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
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


def _in_batches(layers: LayerReference, size: int) -> LayerReference:
    """Feed a network of fixed batch size, repeating inputs to fill its last batch."""

    def fill(values: Floats, start: int) -> Floats:
        return np.resize(values[start : start + size], (size, *values.shape[1:]))

    def run(x: Floats, given: Mapping[str, Floats]) -> dict[str, Floats]:
        parts = [
            layers(fill(x, start), {name: fill(value, start) for name, value in given.items()})
            for start in range(0, len(x), size)
        ]
        return {name: np.concatenate([part[name] for part in parts])[: len(x)] for name in parts[0]}

    return run
