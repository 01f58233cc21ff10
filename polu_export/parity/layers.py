"""Judging a file layer by layer.

The file runs once with its layers exposed. The reference then computes each layer from the file's
own input to that layer, so no error is inherited or amplified, and a fixed limit does fit. Each
activation is compared a second time with all its channels below zero, which tests every exponent.
"""

from collections.abc import Iterator, Mapping, Sequence
from string import ascii_lowercase

import numpy as np

from polu_export.graph.layers import Layer
from polu_export.package.results import LayerResult
from polu_export.parity.exposed import Exposed, Values, dequantize
from polu_export.parity.reference import LayerReference
from polu_export.util.arrays import Array, Floats, per_channel

# Of the layer's root mean square. An activation does no sums, so it rounds less.
ACTIVATION_LIMIT, LIMIT = 1e-5, 1e-4
_GROUP_VALUES = 2**24

Errors = dict[str, Array]  # of each channel, by layer


def steps(layers: Sequence[Layer], held: Sequence[str]) -> Iterator[tuple[Layer, list[Layer]]]:
    """Each layer that a file holds, with those before it that it computes in the same step."""
    skipped: list[Layer] = []
    for layer in layers:
        if layer.name in held:
            yield layer, skipped
            skipped = []
        else:
            skipped.append(layer)


def groups(names: Sequence[str], values: Mapping[str, Array]) -> Iterator[list[str]]:
    """As many layers at a time as fit in a little memory."""
    group: list[str] = []
    for name in names:
        if group and sum(values[n].size for n in [*group, name]) > _GROUP_VALUES:
            yield group
            group = []
        group.append(name)
    if group:
        yield group


def measure_layers(
    file: Exposed, actual: Values, encoded: Array, x: Floats, reference: LayerReference
) -> Errors:
    """`encoded` is the input `x` as the file takes it, and `actual` what it then holds."""
    layers = {layer.name: layer for layer in file.layers}
    errors = {}
    for group in groups(file.held, actual):
        for name, expected in zip(group, reference(x, actual, group), strict=True):
            errors[name] = channel_errors(layers[name], actual[name], expected)
    active = [
        layer.name
        for layer, skipped in steps(file.layers, file.held)
        if not layer.lossy and any(part.activation for part in [*skipped, layer])
    ]
    for group in groups(active, actual):
        given, found = file.probe(encoded, actual, group)
        for name, expected in zip(
            found, reference(x, given, list(found)) if found else (), strict=True
        ):
            probed = channel_errors(layers[name], found[name], expected, not layers[name].weighted)
            errors[name] = np.maximum(errors[name], probed)
    return errors


def judge_layers(
    file: Exposed, errors: Errors, allowances: Mapping[str, float] | None, weight_error: float = 0
) -> tuple[LayerResult, ...]:
    """Lossy layers are held to `allowances` or, with None, set their own."""
    results = []
    for layer, skipped in steps(file.layers, file.held):
        error = float(errors[layer.name].max())
        exact = layer.activation and not skipped
        limit = ACTIVATION_LIMIT if exact else LIMIT + weight_error
        if layer.lossy and allowances is None:
            limit += 1.5 * error + 2e-3 if error < np.inf else 0
        elif layer.lossy and allowances:
            limit = allowances.get(layer.name, limit)
        includes = tuple(earlier.name for earlier in skipped)
        results.append(
            LayerResult(layer.name, error, limit, int(errors[layer.name].argmax()), includes)
        )
    return tuple(results)


def channel_errors(layer: Layer, actual: Floats, expected: Floats, alone: bool = False) -> Array:
    """Relative to the channel's size or, unless `alone`, to the layer's if that is larger."""
    if actual.shape != expected.shape:
        return np.array([np.inf])
    with np.errstate(all="ignore"):
        if layer.codes:
            expected = expected.clip(*(dequantize(layer, end, actual.ndim) for end in (0, 255)))
            rounding = per_channel(layer.scale, actual.ndim).astype(np.float32) * 0.501
            excess = np.maximum(np.abs(actual - expected) - rounding, 0)
        else:
            excess = actual - expected
        power, errors = mean_square(expected), mean_square(excess)
        if not np.isfinite(power).all():  # Such as a mask of minus infinity, which must be kept.
            power = mean_square(np.where(np.isinf(expected), 0, expected))
            errors = mean_square(np.where(actual == expected, 0, excess))
        errors = np.sqrt(errors / np.maximum(power, max(0 if alone else power.mean(), 1e-60)))
    return np.where(np.isnan(errors), np.inf, errors)


def mean_square(values: Floats) -> Array:
    """Of each channel. In float64, where no square of a float32 overflows."""
    axes = ascii_lowercase[: values.ndim]
    total = np.einsum(f"{axes},{axes}->b", values, values, dtype=np.float64)
    return np.asarray(total / (values.size // values.shape[1]))
