"""Kinds of operators: with weights, quantised, and those that ONNX does not define."""

from collections.abc import Iterable
from typing import Protocol

import onnx

# Each gives a sum of products of its first two inputs.
WEIGHTED = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})


class _Node(Protocol):
    @property
    def op_type(self) -> str: ...


def is_quantized(nodes: Iterable[_Node]) -> bool:
    """Whether values are rounded to integers on their way, and not only weights stored as such."""
    return any(
        node.op_type.startswith(
            ("QLinear", "QuantizeLinear", "DynamicQuantize", "QGemm", "QAttention")
        )
        for node in nodes
    )


def is_standard(model: onnx.ModelProto) -> bool:
    """Whether ONNX itself knows every operator, and so can check the graph and infer its shapes."""
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    own = {(function.domain, function.name) for function in model.functions}
    return all(
        (node.domain, node.op_type) in own
        or onnx.defs.has(node.op_type, opsets.get(node.domain, 0), node.domain)
        for node in model.graph.node
    )
