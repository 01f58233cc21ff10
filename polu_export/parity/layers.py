"""Judging a file layer by layer.

The file runs once with its layers exposed. The reference then computes each layer from the file's
own input to that layer, so no error is inherited or amplified, and a fixed limit does fit.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from polu_export.errors import PoluError
from polu_export.graph.layers import LAYERS_KEY, NHWC, Layer, decode_layers
from polu_export.package.results import LayerResult
from polu_export.runtime.session import open_session
from polu_export.util.arrays import INPUT, Array, Floats, per_channel

# Of the layer's root mean square. An activation does no sums, so it rounds less.
ACTIVATION_LIMIT, LIMIT = 1e-5, 1e-4

# From the input and a file's layers, to each of those layers as it should follow from the others.
LayerReference = Callable[[Floats, Mapping[str, Floats]], Mapping[str, Floats]]


def layers_of(model: onnx.ModelProto) -> list[Layer]:
    for entry in model.metadata_props:
        if entry.key == LAYERS_KEY:
            return decode_layers(entry.value)
    raise PoluError("an ONNX file of the package has lost its list of layers")


def _expose(model: onnx.ModelProto, names: list[str]) -> bytes:
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    content: bytes = model.SerializeToString()
    return content


def graph_reference(content: bytes, names: Mapping[str, str] | None = None) -> LayerReference:
    """An ONNX graph as the reference, unoptimised. `names` gives its names for our layers."""

    def reference(x: Floats, given: Mapping[str, Floats]) -> dict[str, Floats]:
        model = onnx.load_from_string(content)
        own = {name: names[name] if names else name for name in given}
        feeds = {model.graph.input[0].name: x}
        fed = {own[name]: f"{own[name]}@given" for name in given}
        for node in model.graph.node:
            node.input[:] = [fed.get(name, name) for name in node.input]
        for name, value in given.items():
            feeds[fed[own[name]]] = value
            kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(fed[own[name]], kind, None))
        session = open_session(_expose(model, list(own.values())), level="none")
        return dict(zip(given, session.run(None, feeds), strict=True))

    return reference


def read_layers(content: bytes, x: Floats, **session: Any) -> tuple[list[Layer], dict[str, Floats]]:
    """A file's list of layers, and the values of those that it holds: float, channels first."""
    model = onnx.load_from_string(content)
    layers = layers_of(model)
    values = {name for node in model.graph.node for name in node.output}
    held = [
        (layer, name)
        for layer in layers
        if (
            name := next(
                (n for n in (layer.codes, layer.name, layer.name + NHWC) if n in values), None
            )
        )
    ]
    wanted = list(dict.fromkeys(name for _, name in held))  # Two layers may share their codes.
    exposed = open_session(_expose(model, wanted), **session)
    outputs = dict(zip(wanted, exposed.run(None, {INPUT: x}), strict=True))
    found = {}
    for layer, name in held:
        value = outputs[name]
        if name == layer.codes:
            value = _decode(layer, value, value.ndim)
        found[layer.name] = np.moveaxis(value, -1, 1).copy() if name.endswith(NHWC) else value
    return layers, found


def _decode(layer: Layer, codes: Array | int, rank: int) -> Floats:
    offset, scale = (per_channel(v, rank).astype(np.float32) for v in (layer.offset, layer.scale))
    return (codes - offset) * scale


def compare_layers(
    layers: list[Layer],
    actual: Mapping[str, Floats],
    expected: Mapping[str, Floats],
    allowances: Mapping[str, float] | None,
) -> tuple[LayerResult, ...]:
    """Lossy int8 layers are held to `allowances` or, with None, set their own."""
    results = []
    skipped: list[Layer] = []
    for layer in layers:
        if layer.name not in actual:
            skipped.append(layer)
            continue
        errors = _channel_errors(layer, actual[layer.name], expected[layer.name])
        error = float(errors.max())
        limit = ACTIVATION_LIMIT if layer.activation and not skipped else LIMIT
        if layer.lossy and allowances is None:
            limit += 1.5 * error + 2e-3 if error < np.inf else 0
        elif layer.lossy and allowances:
            limit = allowances.get(layer.name, limit)
        includes = tuple(earlier.name for earlier in skipped)
        results.append(LayerResult(layer.name, error, limit, int(errors.argmax()), includes))
        skipped = []
    return tuple(results)


def _channel_errors(layer: Layer, actual: Floats, expected: Floats) -> Array:
    if actual.shape != expected.shape:
        return np.array([np.inf])
    with np.errstate(all="ignore"):
        if layer.codes:
            expected = expected.clip(
                _decode(layer, 0, actual.ndim), _decode(layer, 255, actual.ndim)
            )
            rounding = per_channel(layer.scale, actual.ndim).astype(np.float32) * 0.501
            excess = np.maximum(np.abs(actual - expected) - rounding, 0)
        else:
            excess = actual - expected
        power, errors = _mean_square(expected), _mean_square(excess)
        errors = np.sqrt(errors / np.maximum(power, max(power.mean(), 1e-60)))
    return np.where(np.isnan(errors), np.inf, errors)


def _mean_square(values: Floats) -> Array:
    """Of each channel. In float64, where no square of a float32 overflows."""
    rows = values.reshape(*values.shape[:2], -1)
    total: Array = np.einsum("nci,nci->c", rows, rows, dtype=np.float64)
    return total / int(rows.shape[0] * rows.shape[2])
