"""PoLU as the ONNX function `polu::PoLU(x, exponent)`."""

from typing import Any

import onnx_ir as ir
from onnxscript import opset18, script
from onnxscript.values import Opset

from polu_ops import DOMAIN, OP_TYPE, VARIANTS, Variant

op: Any = opset18


@script(Opset(DOMAIN, 1), default_opset=opset18)
def PoLU(x, exponent, mirrored: int):  # type: ignore[no-untyped-def]
    """x for x >= 0. Below zero, -|x|^exponent if `mirrored` is 0 and +|x|^exponent if it is 1."""
    flip = op.CastLike(1 - 2 * op.Constant(value_int=mirrored), x)
    power = op.Pow(op.Abs(x), exponent)
    return op.Where(x < 0.0, op.Sign(x) * flip * power, x)


def attach(model: ir.Model) -> None:
    """Give the model's `polu::PoLU` nodes their body."""
    function = ir.serde.deserialize_function(PoLU.to_function_proto())
    function.opset_imports[""] = model.opset_imports[""]
    model.functions[function.identifier()] = function
    model.opset_imports[DOMAIN] = 1


def make_node(x: ir.Value, exponent: ir.Value, variant: Variant) -> ir.Node:
    return ir.node(OP_TYPE, [x, exponent], {"mirrored": VARIANTS.index(variant)}, domain=DOMAIN)


def variant_of(node: ir.Node) -> Variant:
    return VARIANTS[node.attributes["mirrored"].as_int()]
