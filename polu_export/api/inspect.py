"""`inspect`: what a checkpoint, an ONNX file or a package holds."""

from pathlib import Path
from typing import Any

import msgspec
import onnx
import onnx.numpy_helper

from polu_export.graph.layers import VARIANT_KEY
from polu_export.package.manifest import PLAIN, Contract
from polu_export.package.read import is_in_package, open_package_or_file
from polu_export.util.arrays import Array
from polu_ops import OP_TYPE


class Exponents(msgspec.Struct, frozen=True):
    layer: str
    count: int
    lowest: float
    mean: float
    highest: float


class Description(msgspec.Struct, frozen=True):
    architecture: dict[str, Any] | None
    variant: str | None
    input: str
    classes: tuple[str, ...] | None
    exponents: list[Exponents]
    sizes: dict[str, int]


def describe(path: Path, hints: dict[str, Any]) -> Description:
    if not is_in_package(path):
        return _describe_source(path, hints)
    package, _ = open_package_or_file(path, None)
    manifest = package.manifest
    exponents = _in_graph(onnx.load(package.path(PLAIN))) if PLAIN in manifest.files else {}
    sizes = {name: file.size for name, file in manifest.files.items()}
    return _describe(manifest.architecture, manifest.variant, manifest.contract, exponents, sizes)


def _describe_source(path: Path, hints: dict[str, Any]) -> Description:
    from polu_export.frontend.load import open_source
    from polu_export.frontend.running import contract_of, source_runner
    from polu_export.frontend.source import Hints
    from polu_export.models.nin import NIN
    from polu_ops.module import PoLU

    source = open_source(path, Hints(**hints))
    variant: str | None
    if isinstance(source.network, NIN):
        layers = {name: m for name, m in source.network.named_modules() if isinstance(m, PoLU)}
        exponents = {name: layer.exponent.detach().numpy() for name, layer in layers.items()}
        variant = source.network.architecture.variant if layers else None
        contract = contract_of(source, source_runner(source))
    else:  # Only the steps of an export find a hand-written PoLU.
        import onnx_ir as ir

        from polu_export.frontend.trace import trace

        traced = trace(source)
        model, contract = traced.canonical.model, traced.contract
        exponents, variant = _in_graph(ir.to_proto(model)), model.metadata_props.get(VARIANT_KEY)
    architecture, sizes = msgspec.to_builtins(source.architecture), {path.name: path.stat().st_size}
    return _describe(architecture, variant, contract, exponents, sizes)


def _in_graph(model: onnx.ModelProto) -> dict[str, Array]:
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = (node for node in model.graph.node if node.op_type == OP_TYPE)
    return {node.output[0]: onnx.numpy_helper.to_array(weights[node.input[1]]) for node in nodes}


def _describe(
    architecture: dict[str, Any] | None,
    variant: str | None,
    contract: Contract,
    exponents: dict[str, Array],
    sizes: dict[str, int],
) -> Description:
    return Description(
        architecture and {name: value for name, value in architecture.items() if name != "classes"},
        variant,
        contract.describe(),
        contract.classes,
        [
            Exponents(name, values.size, *map(float, (values.min(), values.mean(), values.max())))
            for name, values in exponents.items()
        ],
        sizes,
    )
