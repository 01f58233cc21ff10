"""`inspect`: what a checkpoint, an ONNX file or a package holds."""

import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import onnx.numpy_helper

from polu_export.data.synthetic import synthetic_inputs
from polu_export.frontend.hints import Hints
from polu_export.graph.layers import VARIANT_KEY
from polu_export.graph.protos import cut, without_bytes_input
from polu_export.package.artifacts import PLAIN
from polu_export.package.contract import Contract
from polu_export.package.read import is_in_package, open_artifact
from polu_export.runtime.backends.onnx import Session
from polu_export.util.arrays import Array, Floats
from polu_export.util.options import refuse_rest, take
from polu_ops import OP_TYPE

_INPUT_VALUES = 8 * 3 * 32 * 32


class Exponents(msgspec.Struct, frozen=True):
    layer: str
    count: int
    lowest: float
    mean: float
    highest: float
    # The root mean square of the negative branch over the layer's, on synthetic pictures.
    # It is 0 for ReLU.
    negative_share: float


class Description(msgspec.Struct, frozen=True):
    architecture: dict[str, Any] | None
    variant: str | None
    input: str
    pictures: str | None
    output: str
    classes: tuple[str, ...] | None
    exponents: list[Exponents]
    sizes: dict[str, int]
    unknown: list[str] = []  # files of kinds that this release does not know


def describe(model: str | os.PathLike[str], **keywords: Any) -> Description:
    hints, path = take(Hints, keywords), Path(model)
    refuse_rest(keywords)
    if not is_in_package(path):
        return _describe_source(model, hints)
    package, _ = open_artifact(path, None)
    manifest, layers = package.manifest, []
    if PLAIN in manifest.artifacts:
        layers = _in_graph(onnx.load_from_string(package.read(PLAIN.name)), manifest.contract)
    sizes = {name: file.size for name, file in manifest.files.items()}
    found = _describe(manifest.architecture, manifest.variant, manifest.contract, layers, sizes)
    return msgspec.structs.replace(found, unknown=manifest.unknown)


def _describe_source(model: str | os.PathLike[str], hints: Hints) -> Description:
    import onnx_ir as ir
    import torch

    from polu_export.frontend.networks.of_torch import TorchNetwork
    from polu_export.frontend.resolve import open_source
    from polu_export.frontend.trace import describe_source, trace
    from polu_ops.module import PoLU

    source, layers = open_source(model, hints), []
    network, variant = source.network, None
    if isinstance(network, TorchNetwork) and network.architecture:
        contract = describe_source(source)
        for name, layer in network.module.named_modules():
            if isinstance(layer, PoLU):
                variant = layer.variant
                layer.register_forward_hook(
                    lambda m, x, y, name=name: layers.append(
                        _summary(name, m.exponent.numpy(), x[0].numpy(), y.numpy())
                    )
                )
        with torch.no_grad():
            network.module(torch.from_numpy(_inputs(contract)))
    else:  # Only the steps of an export find a hand-written PoLU.
        traced = trace(source)
        graph, contract = traced.canonical.model, traced.contract
        layers = _in_graph(ir.to_proto(graph), contract)
        variant = graph.metadata_props.get(VARIANT_KEY)  # type: ignore[assignment]
    sizes = {Path(model).name: Path(model).stat().st_size} if Path(model).is_file() else {}
    return _describe(msgspec.to_builtins(network.architecture), variant, contract, layers, sizes)


def _inputs(contract: Contract) -> Floats:
    inputs = synthetic_inputs(contract.shape)
    return inputs[: max(1, _INPUT_VALUES // inputs[0].size)]


def _in_graph(model: onnx.ModelProto, contract: Contract) -> list[Exponents]:
    without_bytes_input(model)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == OP_TYPE]
    if not nodes:
        return []
    ends = list(dict.fromkeys(name for node in nodes for name in (node.input[0], node.output[0])))
    fed = {model.graph.input[0].name: _inputs(contract)}
    content, inputs = cut(model, [name for name in ends if name not in fed], fed)
    session = Session(content, once=True)
    values = fed | session.run(inputs, session.outputs)
    return [
        _summary(
            node.output[0],
            onnx.numpy_helper.to_array(weights[node.input[1]]),
            values[node.input[0]],
            values[node.output[0]],
        )
        for node in nodes
    ]


def _summary(name: str, exponents: Array, x: Floats, y: Floats) -> Exponents:
    squares = np.square(y, dtype=np.float64)
    share = np.sqrt(squares[x < 0].sum() / max(squares.sum(), 1e-300))
    figures = map(float, (exponents.min(), exponents.mean(), exponents.max(), share))
    return Exponents(name, exponents.size, *figures)


def _describe(
    architecture: dict[str, Any] | None,
    variant: str | None,
    contract: Contract,
    layers: list[Exponents],
    sizes: dict[str, int],
) -> Description:
    return Description(
        architecture and {name: value for name, value in architecture.items() if name != "classes"},
        variant,
        contract.describe(),
        contract.for_pictures().describe() if contract.takes_pictures else None,
        contract.describe_output(),
        contract.classes,
        layers,
        sizes,
    )
