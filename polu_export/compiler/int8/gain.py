"""Which layers run faster in int8, by an estimate that is the same on every machine.

Layers that hand codes to each other form a region. A region gains on its products and on its PoLUs,
and pays for each value that enters or leaves it as a float.
"""

import math

import onnx_ir as ir

from polu_export.compiler.int8.operators import activation_of, is_quantizable, is_rectifier
from polu_export.compiler.linear import linear_weights
from polu_export.graph.tools import item_shape
from polu_ops import OP_TYPE

# Nanoseconds in onnxruntime on one core. Without VNNI, an int8 product takes half a float one.
_FLOAT_PRODUCT = 0.02
_CONVERSION, _TABLE, _FLOAT_POLU = 0.6, 1.3, 3.0  # for each value
_TOO_QUICK_TO_TIME = 100_000
_PASS_CODES = {"Add", "Concat", "MaxPool", "Reshape", "Split", "Transpose"}


def worthwhile(model: ir.Model) -> list[str]:
    """In the graph's order."""
    layers = [node for node in model.graph if is_quantizable(node)]
    if sum(map(_products, layers)) * _FLOAT_PRODUCT >= _TOO_QUICK_TO_TIME:
        gaining = {node for region in _regions(model) if _gain(region) > 0 for node in region}
        layers = [node for node in layers if node in gaining]
    return [str(node.outputs[0].name) for node in layers]


def _size(value: ir.Value | None) -> int:
    return math.prod(item_shape(value) or (0,))


def _products(node: ir.Node) -> int:
    found = linear_weights(node)
    return _size(node.outputs[0]) * found[0][0].size if found else 0


def _regions(model: ir.Model) -> list[set[ir.Node]]:
    regions: dict[ir.Node, set[ir.Node]] = {}
    for node in model.graph:
        before = [regions[other] for other in node.predecessors() if other in regions]
        passes = node.op_type in _PASS_CODES or activation_of(node)
        if is_quantizable(node) or (before and passes):
            joined = {node}.union(*before)
            regions.update(dict.fromkeys(joined, joined))
    return list({id(region): region for region in regions.values()}.values())


def _gain(region: set[ir.Node]) -> float:
    gain, crossing = 0.0, set()
    for node in region:
        result, found = node.outputs[0], linear_weights(node)
        if found and not found[0].shape[1] == 1 < node.attributes.get_int("group", 1):
            gain += _products(node) * _FLOAT_PRODUCT / 2  # A depthwise layer gains nothing.
        elif activation_of(node) and not is_rectifier(node):
            gain += _size(result) * (_FLOAT_POLU * (node.op_type == OP_TYPE) - _TABLE)
        sources = node.inputs[:1] if found or activation_of(node) else node.inputs
        crossing |= {value for value in sources if value and value.producer() not in region}
        crossing |= {value for value in node.outputs if set(value.consumers()) - region}
    return gain - _CONVERSION * sum(map(_size, crossing))
