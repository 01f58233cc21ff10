"""Which layers run faster in int8, by an estimate that is the same on every machine.

Layers that hand codes to each other form a region. A region gains on its products and on its PoLUs,
and pays for each value that enters or leaves it as a float.
"""

import math
from collections.abc import Sequence
from typing import cast

import onnx_ir as ir

from polu_export.compiler.int8.operators import activation_of, gives_codes, is_rectifier
from polu_export.compiler.linear import Linear
from polu_export.graph.tools import known_sizes
from polu_ops import OP_TYPE

# Nanoseconds in onnxruntime on one core. Without VNNI, an int8 product takes half a float one.
_FLOAT_PRODUCT = 0.02
_CONVERSION, _TABLE, _FLOAT_POLU = 0.6, 1.3, 3.0  # for each value
_TAP = 1.5  # to gather one pixel's channels for one tap of a kernel
_TOO_QUICK_TO_TIME = 100_000
_PASS_CODES = {"Add", "Concat", "MaxPool", "Reshape", "Split", "Transpose"}


def worthwhile(model: ir.Model, layers: Sequence[Linear]) -> list[str]:
    """Those of `layers`, in their order."""
    if sum(map(_products, layers)) * _FLOAT_PRODUCT >= _TOO_QUICK_TO_TIME:
        regions = _regions(model, {layer.node for layer in layers})
        gaining = {node for region in regions if _gain(region) > 0 for node in region}
        layers = [layer for layer in layers if layer.node in gaining]
    return [layer.name for layer in layers]


def _size(value: ir.Value | None) -> int:
    return math.prod(known_sizes(value) or (0,))


def _products(layer: Linear) -> int:
    return _size(layer.node.outputs[0]) * int(layer.kernel[0].size)


def _regions(model: ir.Model, layers: set[ir.Node]) -> list[set[ir.Node]]:
    regions: dict[ir.Node, set[ir.Node]] = {}
    alone = []
    for node in model.graph:
        before = [regions[other] for other in node.predecessors() if other in regions]
        passes = node.op_type in _PASS_CODES or activation_of(node)
        if node in layers and not gives_codes(cast(Linear, Linear.of(node))):
            alone.append({node})
        elif node in layers or (before and passes):
            joined = {node}.union(*before)
            regions.update(dict.fromkeys(joined, joined))
    return [*{id(region): region for region in regions.values()}.values(), *alone]


def _gain(region: set[ir.Node]) -> float:
    gain, crossing = 0.0, set()
    for node in region:
        result, found = node.outputs[0], Linear.of(node)
        if found and not gives_codes(found):  # Its floats come with its product.
            return _products(found) * _FLOAT_PRODUCT / 2 - _CONVERSION * _size(node.inputs[0])
        if (
            found and not found.kernel.shape[1] == 1 < found.groups
        ):  # A depthwise layer gains nothing.
            taps, pixels = found.taps.shape[2], _size(result) // len(found.kernel)
            gain += _products(found) * _FLOAT_PRODUCT / 2 - _TAP * taps * pixels * (taps > 1)
        elif activation_of(node) and not is_rectifier(node):
            gain += _size(result) * (_FLOAT_POLU * (node.op_type == OP_TYPE) - _TABLE)
        sources = node.inputs[:1] if found or activation_of(node) else node.inputs
        crossing |= {value for value in sources if value and value.producer() not in region}
        crossing |= {value for value in node.outputs if set(value.consumers()) - region}
    return gain - _CONVERSION * sum(map(_size, crossing))
