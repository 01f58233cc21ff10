"""A source as an ONNX graph, and as the reference that every file is then held to."""

import io
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import nn

from polu_export.errors import PoluError, explained
from polu_export.frontend import onnx_ends
from polu_export.frontend.canonical import OPSET, Canonical, canonicalize
from polu_export.frontend.programs import example_for, program_graph
from polu_export.frontend.running import contract_of, source_engine
from polu_export.frontend.source import Source
from polu_export.graph.quantized import is_quantized, is_standard
from polu_export.graph.tools import item_shape
from polu_export.package.contract import Contract
from polu_export.parity.reference import LayerReference, Reference, SourceGraph, graph_reference
from polu_export.util.arrays import OUTPUT


@dataclass(frozen=True)
class Traced:
    canonical: Canonical
    contract: Contract
    reference: Reference


def trace(source: Source, dynamic_size: bool = False) -> Traced:
    assert source.shape
    if dynamic_size and len(source.shape) != 3:
        raise PoluError(f"--dynamic-size is for pictures, not for {list(source.shape)}")
    run, traced = source_engine(source), cache(lambda: _graph_of(source, dynamic_size))
    contract = contract_of(source, run, lambda: traced()[0].model.graph)
    canonical, layers, graph, batch = traced()
    if dynamic_size and item_shape(canonical.model.graph.inputs[0]):
        raise PoluError("the network takes only one size of picture: drop --dynamic-size")
    name = "torch" if isinstance(source.network, nn.Module) else "the source ONNX file"
    contract = msgspec.structs.replace(contract, dynamic_size=dynamic_size)
    reference = Reference(name, run, layers, graph, batch, is_quantized(canonical.model.graph))
    return Traced(canonical, contract, reference)


def describe_source(source: Source) -> Contract:
    """Its contract, with no export unless that is needed to tell what the outputs mean."""
    with source_engine(source) as run:
        return contract_of(source, run, lambda: _graph_of(source, False)[0].model.graph)


@torch.no_grad()
@explained("cannot export the network")
def _graph_of(
    source: Source, dynamic_size: bool
) -> tuple[Canonical, LayerReference, SourceGraph, int | None]:
    """The graph, its layers' reference, and the only batch size that the reference takes."""
    network = source.network
    assert source.shape
    if isinstance(network, nn.Module):
        if not any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
            return program_graph(network, source, dynamic_size)
        network = _export_script(network, example_for(source))
    dims = network.graph.input[0].type.tensor_type.shape.dim
    if dynamic_size and any(dim.dim_value > 0 for dim in dims[2:]):
        raise PoluError("the file takes only one size of picture: drop --dynamic-size")
    sizes = (source.shape[0], "height", "width") if dynamic_size else source.shape
    plain = onnx.ModelProto()
    plain.CopyFrom(network)
    onnx_ends.set_shape(plain, [source.batch or "batch", *sizes])
    plain.graph.output[0].type.tensor_type.ClearField("shape")
    if not is_standard(plain):
        larger = (source.shape[0], *(side + 32 * dynamic_size for side in source.shape[1:]))
        shapes = (source.batch or 2, *source.shape), (source.batch or 3, *larger)
        onnx_ends.observe_shapes(plain, [np.full(shape, 0.5, np.float32) for shape in shapes])
    canonical = canonicalize(ir.from_proto(plain))
    names = canonical.former_names | {OUTPUT: network.graph.output[0].name}
    return (
        canonical,
        graph_reference(network, names),
        SourceGraph(lambda: network, names),
        source.batch,
    )


def _export_script(network: nn.Module, example: torch.Tensor) -> onnx.ModelProto:
    """Only the older exporter reads TorchScript."""
    buffer: Any = io.BytesIO()
    free = {0: "batch"} | ({2: "height", 3: "width"} if example.dim() == 4 else {})
    torch.onnx.export(
        torch.jit.trace(network.eval(), example, check_trace=False, strict=False),
        (example,),
        buffer,
        dynamo=False,
        opset_version=OPSET,
        input_names=["x"],
        dynamic_axes={"x": free},
    )
    return onnx.load_from_string(buffer.getvalue())
