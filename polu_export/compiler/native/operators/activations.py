"""ONNX's element-wise operators, in terms of the few that kernels compute."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import permutations

import numpy as np

from polu_export.compiler.native.nodes import Node, apply
from polu_export.compiler.native.operators.site import Site
from polu_export.compiler.native.specs import Power
from polu_export.compiler.native.views import View, combined
from polu_export.util.arrays import per_channel
from polu_ops.function import variant_of

_STEEP = 0.84  # 2^-149 to this power is still a normal number.


def _fold(kind: str, *operands: Node) -> Node:
    return reduce(partial(apply, kind), operands)


def _number(node: Node) -> float | None:
    return node.array.item() if node.array is not None and node.array.size == 1 else None


def _multiply(a: Node, b: Node) -> Node:
    """SiLU and GELU cost less as one operation, in whatever order their factors are written."""
    factors = [x for side in (a, b) for x in (side.inputs if side.kind == "Mul" else [side])]
    for x, gate in (a, b), (b, a):
        if gate.kind == "Sigmoid" and gate.inputs[0] is x:
            return apply("Silu", x)
    for x, gate, half in permutations(factors) if len(factors) == 3 else ():
        if _number(half) == 0.5 and _is(gate, "Add", 1) and gate.inputs[0].kind == "Erf":
            (scaled,) = gate.inputs[0].inputs
            if _is(scaled, "Mul", 0.5**0.5) and scaled.inputs[0] is x:
                return apply("Gelu", x)
    return a * b


def _is(node: Node, kind: str, number: float) -> bool:
    return node.kind == kind and math.isclose(_number(node.inputs[1]) or 0, number, rel_tol=2e-7)


def _divide(x: Node, by: Node) -> Node:
    number = _number(by)
    return x * (1 / number) if number and 1e-30 < abs(number) < 1e30 else x / by


def _power(x: Node, exponent: Node) -> Node:
    return {2.0: x * x, 3.0: x * x * x}.get(_number(exponent) or 0) or apply("Pow", x, exponent)


def _clip(x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    x = x if min is None else apply("Max", x, min)
    return x if max is None else apply("Min", x, max)


def _elu(x: Node, argument: Node, alpha: float) -> Node:
    return apply("Where", apply("Less", x, 0), (apply("Exp", argument) - 1) * alpha, x)


def _softplus(x: Node) -> Node:
    return _clip(x, 0) + apply("Log", apply("Exp", apply("Neg", apply("Abs", x))) + 1)


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * apply("Sigmoid", x * (x * x * 0.044715 + 1) * (8 / np.pi) ** 0.5)
    return apply("Gelu", x)


_DIRECT = "Abs Erf Exp GreaterOrEqual Less Log Neg PRelu Sigmoid Sqrt Sub Tanh Where"
# Each takes the operator's inputs, and then its attributes by name.
FORMULAS: dict[str, Callable[..., Node]] = {
    **{kind: partial(apply, kind) for kind in _DIRECT.split()},
    **{kind: partial(_fold, kind) for kind in ("Add", "Max", "Min")},
    "Celu": lambda x, alpha=1.0: _elu(x, x / alpha, alpha),
    "Clip": _clip,
    "Div": _divide,
    "Elu": lambda x, alpha=1.0: _elu(x, x, alpha),
    "Gelu": _gelu,
    "Greater": lambda a, b: apply("Less", b, a),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: _clip(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * _clip(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha=0.01: apply("PRelu", x, alpha),
    "LessOrEqual": lambda a, b: apply("GreaterOrEqual", b, a),
    "Mish": lambda x: x * apply("Tanh", _softplus(x)),
    "Mul": _multiply,
    "Pow": _power,
    "Reciprocal": partial(apply, "Div", 1),
    "Relu": lambda x: _clip(x, 0),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: _elu(x, x, alpha) * gamma,
    "Sign": lambda x: apply("Less", 0, x) - apply("Less", x, 0),
    "Softplus": _softplus,
    "Sum": partial(_fold, "Add"),
}


def elementwise(site: Site) -> View:
    inputs, given = site.node.inputs, {k: a.value for k, a in site.node.attributes.items()}

    def make(*nodes: Node) -> Node:
        left = iter(nodes)
        return FORMULAS[site.node.op_type](*(value and next(left) for value in inputs), **given)

    return combined(make, *(site.reading[value] for value in inputs if value))


def polu(site: Site) -> View:
    exponents, mirrored = np.asarray(site.settings(1)[0]), variant_of(site.node) == "mirrored"
    power = Power(mirrored, bool(exponents.max() > _STEEP), site.reading.rough)
    return combined(partial(apply, "PoLU", power=power), site.x, View.constant(exponents))


def batch_norm(site: Site) -> View:
    gain, bias, mean, variance = (np.asarray(array, np.float64) for array in site.settings(4))
    gain = gain / np.sqrt(variance + site.node.attributes.get_float("epsilon", 1e-5))
    given = (View.constant(per_channel(v, len(site.dims))) for v in (gain, bias - mean * gain))
    return combined(lambda x, factor, offset: x * factor + offset, site.x, *given)
