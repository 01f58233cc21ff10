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
    "Transpose", "Unsqueeze",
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

    A softmax shows in the numbers, however it is spelled. A sigmoid shows only in the graph.
    """
    rows = outputs.astype(np.float64)
    with np.errstate(over="ignore"):
        if rows.shape[1] > 1 and rows.min() >= 0 and np.allclose(rows.sum(1), 1, 0, 1e-4):
            return "probabilities", False
        if rows.shape[1] > 1 and np.allclose(np.exp(rows).sum(1), 1, 0, 1e-4):
            return "log-probabilities", False
    if rows.min() >= 0 and rows.max() <= 1:
        low, high = _bounds(graph().outputs[0])
        return ("probabilities", True) if low >= 0 and high <= 1 + 1e-6 else ("logits", False)
    if rows.max() <= 0 and _bounds(graph().outputs[0])[1] <= 0:
        return "log-probabilities", True
    return "logits", False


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
        case "Sigmoid" | "Softmax" | "HardSigmoid":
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
