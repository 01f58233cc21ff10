"""`inspect`: what a checkpoint, an ONNX file or a package holds."""

import math
from pathlib import Path
from typing import Any

import msgspec
import onnx
import onnx.numpy_helper

from polu_export.graph.layers import VARIANT_KEY
from polu_export.package.manifest import PLAIN, Contract
from polu_export.package.read import is_in_package, open_package_or_file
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
    parameters: int  # in the ONNX graph, with batch norm folded
    exponents: list[Exponents]
    sizes: dict[str, int]


def describe(path: Path, hints: dict[str, Any]) -> Description:
    if not is_in_package(path):
        return _describe_source(path, hints)
    package, _ = open_package_or_file(path, None)
    manifest = package.manifest
    model = onnx.load(package.path(PLAIN)) if PLAIN in manifest.files else onnx.ModelProto()
    sizes = {name: file.size for name, file in manifest.files.items()}
    return _describe(model, manifest.architecture, manifest.variant, manifest.contract, sizes)


def _describe_source(path: Path, hints: dict[str, Any]) -> Description:
    """Through the same steps as an export, so that a hand-written PoLU shows too."""
    import onnx_ir as ir

    from polu_export.exporting.trace import trace
    from polu_export.sources.load import open_source
    from polu_export.sources.source import Hints

    source = open_source(path, Hints(**hints))
    traced = trace(source)
    model = traced.canonical.model
    return _describe(
        ir.to_proto(model),
        msgspec.to_builtins(source.architecture),
        model.metadata_props.get(VARIANT_KEY),
        traced.contract,
        {path.name: path.stat().st_size},
    )


def _describe(
    model: onnx.ModelProto,
    architecture: dict[str, Any] | None,
    variant: str | None,
    contract: Contract,
    sizes: dict[str, int],
) -> Description:
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    exponents = []
    for node in model.graph.node:
        if node.op_type == OP_TYPE:
            values = onnx.numpy_helper.to_array(weights[node.input[1]])
            summary = map(float, (values.min(), values.mean(), values.max()))
            exponents.append(Exponents(node.output[0], values.size, *summary))
    floats = (t for t in weights.values() if t.data_type == onnx.TensorProto.FLOAT)
    return Description(
        architecture and {name: value for name, value in architecture.items() if name != "classes"},
        variant,
        contract.describe(),
        contract.classes,
        sum(math.prod(tensor.dims) for tensor in floats),
        exponents,
        sizes,
    )
