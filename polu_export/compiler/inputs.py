"""The nodes in front of a graph that let it take bytes, or pictures of any size.

They follow `Transform.read`. `Resize` has only two of its filters, so the others are spelled out.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import TapeBuilder

from polu_export.data.sampling import CUBIC, FILTERS
from polu_export.data.transform import MAX_RESIZED_PIXELS, Transform
from polu_export.errors import PoluError
from polu_export.graph.protos import CROP, FLOAT_INPUT
from polu_export.graph.tools import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, literal
from polu_export.package.contract import LUMA, Contract
from polu_export.util.arrays import INPUT

_BYTE, _FLOAT, _DOUBLE, _LONG = (ir.DataType[n] for n in ("UINT8", "FLOAT", "DOUBLE", "INT64"))
_LEAST_OPSET = 18
_PILLOW_CUBIC = -0.5
_RESIZE_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_PILLOW_REACH = {"box": 0.5, "hamming": 1, "lanczos": 3}
_DOWN, _ACROSS = 0, 1


def take_bytes(graph: ir.Graph) -> None:
    op: Any = TapeBuilder()
    floats = graph.inputs[0]
    assert floats.shape
    pixels = ir.val(INPUT, _BYTE, ir.Shape([floats.shape[i] for i in TO_CHANNELS_LAST]))
    moved = op.Cast(op.Transpose(pixels, perm=TO_CHANNELS_FIRST), to=_FLOAT)
    _prepend(graph, op, pixels, op.Div(moved, literal(op, 255)), FLOAT_INPUT)


def take_pictures(model: ir.Model, contract: Contract) -> None:
    """The graph must take bytes."""
    if model.opset_imports[""] < _LEAST_OPSET:
        raise PoluError(f"--input picture needs a graph of opset {_LEAST_OPSET} or later")
    op: Any = TapeBuilder()
    graph, t, long = model.graph, contract.for_pictures(), partial(literal, op, dtype=np.int64)
    assert graph.inputs[0].shape
    picture = ir.val(INPUT, _BYTE, ir.Shape([graph.inputs[0].shape[0], "height", "width", 3]))
    before = [op.Gather(op.Shape(picture), long(axis)) for axis in (1, 2)]
    after = [long(length) for length in t.resize]
    if not t.stretch:
        fitted = (op.Div(op.Mul(after[1 - i], before[i]), before[1 - i]) for i in (0, 1))
        after = list(map(op.Max, after, fitted))
    # ONNX cannot raise an error, but it refuses an index that is out of range.
    excess = op.Cast(op.Greater(op.Mul(*after), long(MAX_RESIZED_PIXELS)), to=_LONG)
    zero = op.Gather(long([0]), excess)
    after = [op.Add(length, zero) for length in after]
    x = op.Transpose(picture, perm=TO_CHANNELS_FIRST)

    def passes(op: Any, *order: int) -> Any:
        y = x
        for axis in order:
            y = _along(op, t, y, axis, before[axis], after[axis])
        return _to_bytes(op, y) if not t.antialias and t.interpolation != "nearest" else y

    if t.antialias and t.interpolation != "nearest":
        lower, narrower = map(op.Sub, before, after)
        y = op.If(
            op.Greater(lower, op.Max(op.Add(narrower, narrower), long(0))),
            then_branch=_branch("down first", lambda op: passes(op, _DOWN, _ACROSS)),
            else_branch=_branch("across first", lambda op: passes(op, _ACROSS, _DOWN)),
        )
    else:
        y = passes(op, _DOWN, _ACROSS)
    y = op.Reshape(op.Transpose(y, perm=TO_CHANNELS_LAST), long([0, *t.crop, 3]))
    if contract.colours == 1:
        y = _to_bytes(op, op.MatMul(op.Cast(y, to=_FLOAT), literal(op, np.c_[list(LUMA)])))
    _prepend(graph, op, picture, y, CROP)
    zero.producer().name = f"{INPUT}@the picture is too thin to resize"


def _along(op: Any, t: Transform, x: Any, axis: int, before: Any, after: Any) -> Any:
    """A batch with channels first, resized and cropped along one axis."""
    long, real = partial(literal, op, dtype=np.int64), partial(literal, op, dtype=np.float64)
    half = op.Div(op.Cast(op.Sub(after, long(t.crop[axis])), to=_FLOAT), literal(op, 2))
    start = op.Cast(half if t.round_down else op.Round(half), to=_LONG)
    kept = op.Add(start, long(np.arange(t.crop[axis])))
    if t.antialias and t.interpolation in _RESIZE_MODES:
        size = op.ScatterElements(op.Shape(x), long([2 + axis]), op.Reshape(after, long([1])))
        mode = {"mode": _RESIZE_MODES[t.interpolation], "cubic_coeff_a": _PILLOW_CUBIC}
        resized = op.Resize(x, None, None, size, antialias=1, exclude_outside=1, **mode)
        ends = (op.Reshape(op.Add(start, long(n)), long([1])) for n in (0, t.crop[axis]))
        return op.Slice(resized, *ends, long([2 + axis]))

    lengths, last = [op.Cast(n, to=_DOUBLE) for n in (before, after)], op.Sub(before, long(1))
    # onnxruntime would join `1 / x` with a product, which rounds differently.
    step = op.Div(*lengths) if t.antialias else op.Reciprocal(op.Div(*lengths[::-1]))
    if t.interpolation == "nearest":
        at = op.Mul(op.Cast(kept, to=_DOUBLE), step)
        if t.antialias:  # Pillow adds up its steps.
            first = op.Reshape(op.Div(step, real(2)), long([1]))
            steps = op.Concat(first, op.Expand(step, op.Reshape(after, long([1]))), axis=0)
            at = op.Gather(op.CumSum(steps, long(0)), kept)
        return op.Gather(x, op.Min(op.Cast(at, to=_LONG), last), axis=2 + axis)

    places, weights = _taps(op, t, op.Cast(kept, to=_DOUBLE), step, lengths[0])
    places = op.Max(op.Min(places, last), long(0))
    if not t.antialias:  # It reads few pixels, and does not round between the axes.
        taken = op.Cast(op.Gather(x, places, axis=2 + axis), to=_FLOAT)
        weights = op.Unsqueeze(weights, long([2])) if axis == _DOWN else weights
        return op.ReduceSum(op.Mul(taken, weights), long([3 + axis]), keepdims=0)
    size = op.Concat(long([t.crop[axis]]), op.Reshape(before, long([1])), axis=0)
    matrix = op.ScatterElements(op.ConstantOfShape(size), places, weights, axis=1, reduction="add")
    x = op.Cast(x, to=_FLOAT)
    factors = (matrix, x) if axis == _DOWN else (x, op.Transpose(matrix))
    return _to_bytes(op, op.MatMul(*factors))


def _taps(op: Any, t: Transform, outputs: Any, step: Any, before: Any) -> tuple[Any, Any]:
    """For each output, the places that it reads and their weights."""
    real = partial(literal, op, dtype=np.float64)
    reach = _PILLOW_REACH[t.interpolation] if t.antialias else FILTERS[t.interpolation][0] / 2
    widening = op.Max(step, real(1)) if t.antialias else real(1)
    radius, column = op.Mul(widening, real(reach)), literal(op, [1], np.int64)
    centres = op.Unsqueeze(op.Mul(op.Add(outputs, real(0.5)), step), column)
    first, end = (op.Floor(op.Add(side(centres, radius), real(0.5))) for side in (op.Sub, op.Add))
    count = op.Add(op.Add(radius, radius), real(t.antialias))
    places = op.Add(first, op.Range(real(0), count, real(1)))
    distances = op.Mul(op.Add(op.Sub(places, centres), real(0.5)), op.Reciprocal(widening))
    weights = _weights(op, t, distances, reach)
    if t.antialias:
        inside = op.And(op.GreaterOrEqual(places, real(0)), op.Less(places, op.Min(end, before)))
        weights = op.Mul(weights, op.Cast(inside, to=_FLOAT))
    total = op.Max(op.ReduceSum(weights, column), literal(op, 1e-30))
    return op.Cast(places, to=_LONG), op.Div(weights, total)


def _weights(op: Any, t: Transform, distances: Any, reach: float) -> Any:
    if t.interpolation == "box":
        low, high = (literal(op, end, np.float64) for end in (-reach, reach))
        inside = op.And(op.Greater(distances, low), op.LessOrEqual(distances, high))
        return op.Cast(inside, to=_FLOAT)
    d = op.Clip(op.Abs(op.Cast(distances, to=_FLOAT)), literal(op, 1e-9), literal(op, reach))

    def polynomial(x: Any, highest: float, *others: float) -> Any:
        total = literal(op, highest)
        for coefficient in others:
            total = op.Add(op.Mul(total, x), literal(op, coefficient))
        return total

    def sinc(width: float) -> Any:
        angle = op.Mul(d, literal(op, math.pi / width))
        return op.Div(op.Sin(angle), angle)

    match t.interpolation:
        case "bilinear":
            return polynomial(d, -1, 1)
        case "bicubic":
            near = polynomial(d, CUBIC + 2, -CUBIC - 3, 0, 1)
            far = polynomial(d, *(CUBIC * n for n in (1, -5, 8, -4)))
            return op.Where(op.Less(d, literal(op, 1)), near, far)
        case "hamming":
            return op.Mul(sinc(1), polynomial(op.Cos(op.Mul(d, literal(op, math.pi))), 0.46, 0.54))
    return op.Mul(sinc(1), sinc(reach))


def _to_bytes(op: Any, x: Any) -> Any:
    clipped = op.Clip(op.Add(x, literal(op, 0.5)), literal(op, 0), literal(op, 255))
    return op.Cast(op.Floor(clipped), to=_BYTE)


def _branch(name: str, compute: Callable[[Any], ir.Value]) -> ir.Graph:
    op: Any = TapeBuilder()
    output = compute(op)
    output.dtype = _BYTE
    return ir.Graph([], [output], nodes=_named(op, f"{INPUT}@{name}"), name=name)


def _prepend(graph: ir.Graph, op: Any, given: ir.Value, made: ir.Value, name: str) -> None:
    """The graph takes `given`, from which `op` has made its former input."""
    nodes, former = _named(op, name), graph.inputs[0]
    made.name, made.type, made.shape = name, former.type, former.shape
    former.replace_all_uses_with(made)
    graph.inputs[0] = given
    graph[0].prepend(nodes)


def _named(op: Any, prefix: str) -> list[ir.Node]:
    for i, node in enumerate(op.nodes):
        node.name = node.outputs[0].name = f"{prefix}{i}"
    return list(op.nodes)
