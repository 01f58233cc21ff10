"""A `MatMul` that has no weights. If it ends an attention, one kernel computes all of that."""

import math

import numpy as np
import onnx_ir as ir

from polu_export.compiler.native.cores.attention import MOST_KEYS, Attention, Matrices
from polu_export.compiler.native.cores.copies import Gather
from polu_export.compiler.native.nodes import CONSTANT, INPUT, compute, packed
from polu_export.compiler.native.operators.site import Site, dims_of
from polu_export.compiler.native.specs import LANES, round_up
from polu_export.compiler.native.views import View, gathered, grid, in_runs
from polu_export.graph.tools import constant
from polu_export.util.arrays import Array

_HIDDEN = -1e30  # Kernels take a mask to be finite.


def matrices(site: Site) -> View:
    left, right = (site.reading[value] for value in site.node.inputs)
    if min(left.places.ndim, right.places.ndim) < 2:
        raise NotImplementedError("of a vector")
    if fused := _attention(site, right):
        return fused
    nodes = (gathered(x.node, _batched(x, site.dims)) for x in (left, right))
    shape = (site.dims[-1], math.prod(site.dims[:-2]), site.dims[-2])
    work = math.prod(shape) * left.places.shape[-1]
    return View.of(compute(Matrices(), shape, *nodes, work=work), site.dims, -1)


def _batched(x: View, dims: tuple[int, ...]) -> Array:
    own = x.places.shape[-2:]
    return np.broadcast_to(x.places, (*dims[:-2], *own)).reshape(-1, *own)


def _attention(site: Site, values: View) -> View | None:
    probabilities, dims = site.node.inputs[0], site.dims
    softmax = probabilities and probabilities.producer()
    if not (probabilities and softmax and softmax.op_type == "Softmax"):
        return None
    whole = (*dims[:-1], keys := values.places.shape[-2])
    if dims_of(probabilities) != whole or keys > MOST_KEYS:
        return None
    if softmax.attributes.get_int("axis", -1) not in (-1, len(dims) - 1):
        return None
    if not (found := _scores(softmax.inputs[0], whole)):
        return None
    product, factor, bias = found
    q, k = (site.reading[value] for value in product.inputs)
    outer = dims_of(product.outputs[0])
    (q, q_factor), (k, k_factor) = _unscaled(q), _unscaled(k)
    tokens = [
        _tokens(q, _batched(q, outer)),
        _tokens(k, _batched(k, outer).swapaxes(1, 2)),
        _tokens(values, _batched(values, dims)),
    ]
    (count, size), depth = dims[-2:], q.places.shape[-1]
    heads = dims[-3] if len(dims) > 2 and size % LANES == 0 else 1
    biases, factor = _packed_bias(bias * math.log2(math.e)), factor * q_factor * k_factor
    core = Attention(depth, keys, heads, len(biases) if biases.any() else 0)
    shape = (heads * size, math.prod(dims[:-2]) // heads, count)
    given = packed(np.array([factor * math.log2(math.e)], "f")), packed(biases[: core.biases])
    starts, work = (
        [x.places[None, None, :, 0, 0] for x in tokens],
        math.prod(whole) * (depth + size),
    )
    node = compute(core, shape, *(x.node for x in tokens), *given, places=starts, work=work)
    return View(node, grid(shape).reshape(-1, count, heads, size).swapaxes(1, 2).reshape(dims))


def _scores(value: ir.Value | None, dims: tuple[int, ...]) -> tuple[ir.Node, float, Array] | None:
    """The product, factor and bias that give the value, if it is so made. The bias has 3 axes."""
    factor, bias = 1.0, np.zeros((1, *dims[-2:]), np.float32)
    while value and (node := value.producer()):
        own = dims_of(value)
        if own[-2:] != dims[-2:] or math.prod(own) != math.prod(dims):
            return None
        if node.op_type == "MatMul":
            return (
                (node, factor, bias) if all(len(dims_of(x)) > 1 for x in node.inputs if x) else None
            )
        value, *others = node.inputs
        if node.op_type in ("Add", "Mul") and constant(value) is not None:
            value, others = others[0], [value]
        given = constant(others[0]) if others else None
        if node.op_type == "Add" and given is not None:
            bias = bias + factor * np.broadcast_to(given.clip(_HIDDEN), own).reshape(-1, *own[-2:])
        elif node.op_type in ("Mul", "Div") and given is not None and given.size == 1:
            factor *= given.item() if node.op_type == "Mul" else 1 / given.item()
        elif node.op_type not in ("Reshape", "Identity"):
            return None
    return None


def _unscaled(x: View) -> tuple[View, float]:
    """What the view is a multiple of, from before any copy that was made to multiply it."""
    node, places, factor = x.node, x.places, 1.0
    while True:
        if node.kind == "Mul" and (by := node.inputs[1].array) is not None and by.size == 1:
            factor *= by.item()
        elif isinstance(node.core, Gather):
            places = node.places[0].transpose(1, 2, 0).ravel()[places]
        else:
            return View(node, places), factor
        node = node.inputs[0]


def _tokens(x: View, places: Array) -> View:
    """The same [heads, tokens, channels], where a head's tokens are neighbours in one row."""
    channels, _, width = x.node.shape
    rows = places[..., 0] // (channels * width)
    in_line = (np.diff(places[..., 0]) == channels).all() and (rows == rows[:, :1]).all()
    if in_line and in_runs(x.node, places) and x.node.kind not in (CONSTANT, INPUT):
        return View(x.node, places)
    node = gathered(x.node, places)
    return View(node, grid(node.shape))


def _packed_bias(bias: Array) -> Array:
    """With no more heads than it takes to repeat."""
    heads, count, keys = bias.shape
    periods = (n for n in range(1, heads + 1) if heads % n == 0)
    period = next(n for n in periods if (bias.reshape(-1, n, count, keys) == bias[:n]).all())
    padded = np.pad(bias[:period], ((0, 0), (0, round_up(count, LANES) - count), (0, 0)), "edge")
    return padded.reshape(period, -1, LANES, keys).swapaxes(2, 3).astype(np.float32)
