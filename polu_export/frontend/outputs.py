"""Which of a network's outputs is its answer, and what that answer means."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.errors import PoluError
from polu_export.graph.tools import constant
from polu_export.package.contract import Values
from polu_export.util.arrays import OUTPUT, Floats

_Bounds = tuple[float, float]
_ANY = (-math.inf, math.inf)
# Operators whose output lies within the bounds of their first input.
_WITHIN = {
    "AveragePool", "Cast", "Expand", "Flatten", "Gather", "GlobalAveragePool", "GlobalMaxPool",
    "Identity", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin", "Reshape", "Slice", "Squeeze",
    "Transpose", "Unsqueeze", "QuantizeLinear", "DequantizeLinear",
}  # fmt: skip
# Operators that only round, rescale or rearrange a row.
_ROUNDING = {
    "Cast", "Clip", "DequantizeLinear", "Div", "Flatten", "Floor", "Identity", "Mul",
    "QuantizeLinear", "Reshape", "Round", "Squeeze", "Unsqueeze",
}  # fmt: skip
_DEPTH = 16


def is_vector(shape: Sequence[int]) -> bool:
    """Whether an output of this shape, without the batch axis, is one row of numbers."""
    return sum(size != 1 for size in shape) <= 1


def choose_output(
    shapes: Mapping[str, Sequence[int] | None],
    key: str | None,
    feeds: Callable[[str, str], bool],
) -> str:
    """`feeds` says whether one output goes into computing another, as features go into logits."""
    names = list(shapes)
    if key is not None:
        if key not in names and not (key.isdecimal() and int(key) < len(names)):
            raise PoluError(f"--output-key {key} is none of the outputs {', '.join(names)}")
        return key if key in names else names[int(key)]
    if not names:
        raise PoluError("the network gives no tensor of floats")
    if OUTPUT in names:
        return OUTPUT
    rows = [name for name in names if (shape := shapes[name]) is not None and is_vector(shape)]
    names = rows or names
    last = [one for one in names if not any(feeds(one, two) for two in names if two != one)]
    if len(last) != 1:
        listed = " or ".join(f"{name} ({list(shapes[name] or ())})" for name in shapes)
        raise PoluError(f"the network has several outputs: pass --output-key {listed}")
    return last[0]


def meaning(outputs: Floats, graph: Callable[[], ir.Graph]) -> tuple[Values, bool]:
    """What rows of outputs are, and whether each class has a probability of its own.

    A softmax shows in the numbers, however it is spelled, unless they are rounded. That, and a
    sigmoid, show only in the graph.
    """
    rows, several = outputs.astype(np.float64), outputs.shape[1] > 1
    in_half = (outputs.clip(-1, 1).astype(np.float16) == outputs).all()
    slack = 2**-8 if in_half else 1e-4  # bfloat16's rounding, or a long sum's in float32
    with np.errstate(over="ignore"):
        if several and rows.min() >= 0 and np.allclose(rows.sum(1), 1, 0, slack):
            return "probabilities", False
        if several and np.allclose(np.exp(rows).sum(1), 1, 0, 1e-4):
            return "log-probabilities", False
    if rows.min() < 0 < rows.max():
        return "logits", False
    last, (low, high) = _last_step(graph().outputs[0]), _bounds(graph().outputs[0])
    if several and last in ("Softmax", "QLinearSoftmax"):
        if rows.min() < 0 or rows.max() > 1 + slack:
            raise PoluError("the network gives a softmax on another scale: pass --regression")
        return "probabilities", False
    if rows.max() <= 0 and high <= 0:
        return "log-probabilities", not (several and last == "LogSoftmax")
    return ("probabilities", True) if low >= 0 and high <= 1 + 1e-6 else ("logits", False)


def _last_step(value: ir.Value | None) -> str:
    """The last operator that does more than `_ROUNDING` with constants does."""
    while value and (node := value.producer()):
        computed = (v for v in node.inputs[1:] if v and v.dtype != ir.DataType.INT64)
        if node.op_type not in _ROUNDING or any(constant(v) is None for v in computed):
            return node.op_type
        value = node.inputs[0]
    return ""


def _bounds(output: ir.Value) -> _Bounds:
    """What the value lies within, whatever the network's input."""

    @cache
    def of(value: ir.Value | None, depth: int) -> _Bounds:
        if (array := constant(value)) is not None:
            return (float(array.min()), float(array.max())) if array.size else _ANY
        node = value.producer() if value else None
        if node is None or depth == _DEPTH:
            return _ANY
        parts = [of(v, depth + 1) if v else _ANY for v in node.inputs] or [_ANY]
        with np.errstate(all="ignore"):
            ends = np.array(_ends(node.op_type, np.array(parts)), float)
        return _ANY if np.isnan(ends).any() else (float(ends.min()), float(ends.max()))

    return of(output, 0)


def _ends(op_type: str, parts: np.ndarray) -> Any:
    first, last = parts[0], parts[-1]
    match op_type:
        case "Sigmoid" | "Softmax" | "HardSigmoid" | "QLinearSigmoid":
            return 0, 1
        case "LogSoftmax":
            return -math.inf, 0
        case "Tanh":
            return -1, 1
        case "Softplus":
            return 0, math.inf
        case "Exp" | "Log" | "Neg":
            return {"Exp": np.exp, "Log": np.log, "Neg": np.negative}[op_type](first)
        case "Add" | "Sum" | "Sub":
            return first - last[::-1] if op_type == "Sub" else parts.sum(axis=0)
        case "Mul":
            return np.outer(first, last)
        case "Div" | "Reciprocal" if last[0] > 0:
            return np.outer(first if op_type == "Div" else 1, 1 / last)
        case "Concat" | "Max" | "Min" | "Mean":
            return parts
        case "Clip" if np.isfinite(first).all():  # Clipped logits are still logits.
            low, high = (parts[i, i - 1] if i < len(parts) else _ANY[i - 1] for i in (1, 2))
            return np.clip(first, low, high)
    return first if op_type in _WITHIN else _ANY
