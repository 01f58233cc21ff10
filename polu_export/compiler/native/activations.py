"""ONNX's element-wise operators, in terms of the few that kernels compute."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from polu_export.compiler.native.nodes import Node, apply
from polu_export.compiler.native.specs import Power
from polu_ops.function import variant_of

_DIRECT = {
    "Abs", "Div", "Erf", "Exp", "GreaterOrEqual", "Less", "Log", "Mul", "Neg", "Pow", "PRelu",
    "Sigmoid", "Sqrt", "Sub", "Tanh", "Where",
}  # fmt: skip
_FOLDED = {"Add": "Add", "Sum": "Add", "Max": "Max", "Min": "Min"}
_COMPOSED = {
    "Celu", "Clip", "Elu", "Gelu", "Greater", "HardSigmoid", "HardSwish", "LeakyRelu",
    "LessOrEqual", "Mish", "PoLU", "Reciprocal", "Relu", "Selu", "Sign", "Softplus",
}  # fmt: skip
ELEMENTWISE = _DIRECT | _FOLDED.keys() | _COMPOSED
_STEEP = 0.84  # 2^-149 to this power is still a normal number.


def elementwise(node: ir.Node, inputs: Sequence[Node | None], rough: bool) -> Node:
    x, kind, given = inputs[0], node.op_type, node.attributes
    assert x
    if kind in _DIRECT:
        return apply(kind, *inputs)
    if kind in _FOLDED:
        return reduce(partial(apply, _FOLDED[kind]), inputs[1:], x)
    match kind:
        case "PoLU":
            assert inputs[1] and inputs[1].array is not None
            steep = bool(inputs[1].array.max() > _STEEP)
            return apply(kind, *inputs, power=Power(variant_of(node) == "mirrored", steep, rough))
        case "Relu":
            return apply("Max", x, 0)
        case "Clip":
            for bound, side in zip(inputs[1:], ("Max", "Min"), strict=False):
                x = apply(side, x, bound) if bound else x
            return x
        case "LeakyRelu":
            return apply("PRelu", x, given.get_float("alpha", 0.01))
        case "Elu":
            return _elu(x, x, given.get_float("alpha", 1.0))
        case "Celu":
            return _elu(x, apply("Div", x, alpha := given.get_float("alpha", 1.0)), alpha)
        case "Selu":
            inner = _elu(x, x, given.get_float("alpha", 1.6732632))
            return apply("Mul", inner, given.get_float("gamma", 1.050701))
        case "HardSigmoid":
            return _ramp(x, given.get_float("alpha", 0.2), given.get_float("beta", 0.5))
        case "HardSwish":
            return apply("Mul", x, _ramp(x, 1 / 6, 0.5))
        case "Gelu" if given.get_string("approximate") == "tanh":
            cubic = apply("Mul", x, apply("Add", apply("Mul", apply("Mul", x, x), 0.044715), 1))
            return apply("Mul", x, apply("Sigmoid", apply("Mul", cubic, (8 / np.pi) ** 0.5)))
        case "Gelu":
            twice = apply("Add", apply("Erf", apply("Mul", x, 0.5**0.5)), 1)
            return apply("Mul", apply("Mul", x, 0.5), twice)
        case "Softplus":
            return _softplus(x)
        case "Mish":
            return apply("Mul", x, apply("Tanh", _softplus(x)))
        case "Reciprocal":
            return apply("Div", 1, x)
        case "Sign":
            return apply("Sub", apply("Less", 0, x), apply("Less", x, 0))
    return apply({"Greater": "Less", "LessOrEqual": "GreaterOrEqual"}[kind], inputs[1], x)


def _elu(x: Node, argument: Node, alpha: float) -> Node:
    below = apply("Mul", apply("Sub", apply("Exp", argument), 1), alpha)
    return apply("Where", apply("Less", x, 0), below, x)


def _ramp(x: Node, slope: float, offset: float) -> Node:
    return apply("Min", apply("Max", apply("Add", apply("Mul", x, slope), offset), 0), 1)


def _softplus(x: Node) -> Node:
    rest = apply("Log", apply("Add", apply("Exp", apply("Neg", apply("Abs", x))), 1))
    return apply("Add", apply("Max", x, 0), rest)
