"""Judging a file layer by layer.

The file runs once with its layers exposed. The reference then computes each layer from the file's
own input to that layer, so no error is inherited or amplified, and a fixed limit does fit. Each
activation is compared a second time with all its channels below zero, which tests every exponent.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from string import ascii_lowercase

import numpy as np

from polu_export.graph.layers import HALF_STEP, Layer, Noise
from polu_export.package.results import LayerResult
from polu_export.parity.exposed import Exposed, Values, dequantize
from polu_export.parity.logits import MARGIN
from polu_export.parity.reference import LayerReference, Reference, graph_reference, renamed
from polu_export.parity.rounding import noisy, shaken
from polu_export.util.arrays import Array, Floats, per_channel
from polu_export.util.memory import Shelf

# Of the layer's root mean square. An activation does no sums, so it rounds less.
ACTIVATION_LIMIT, LIMIT = 1e-5, 1e-4
_ROUGH = 2e-3  # An integer file may compute PoLU to four digits, and keep constants in float16.
# A layer of zeros counts as this large, since PoLU in plain operators may give 2e-35 for 0.
_LEAST_POWER = 1e-28**2
_GROUP_VALUES, _FEW = 2**24, 32
_HELD_VALUES = 2**26  # With more, a file's layers wait on disk.

Errors = dict[str, Array]  # of each channel, by layer


def judge_layers(
    file: Exposed,
    encoded: Array,
    x: Floats,
    reference: Reference,
    allowances: Mapping[str, float] | Noise,
    weight_error: float = 0,
) -> tuple[tuple[LayerResult, ...], dict[str, tuple[int, ...]]]:
    """Each layer's result and shape. `encoded` is the input `x` as the file takes it.

    Lossy layers are held to `allowances`, or to what that noise gives them.
    """
    if reference.names is not None:
        file.keep(reference.names)
    with _read_layers(file, encoded) as actual:
        results = _judge(file, actual, encoded, x, reference, allowances, weight_error)
        return results, {name: value.shape for name, value in actual.items()}


@contextmanager
def _read_layers(file: Exposed, encoded: Array) -> Iterator[Values]:
    sizes = {name: size * len(encoded) for name, size in file.sizes().items()}
    parts = list(groups(sizes, _HELD_VALUES))
    if len(parts) == 1:
        yield file.read(encoded, file.held)
        return
    with closing(Shelf()) as shelf:
        for names in parts:
            shelf.update(file.read(encoded, names))
        yield shelf


def _judge(
    file: Exposed,
    actual: Values,
    encoded: Array,
    x: Floats,
    reference: Reference,
    allowances: Mapping[str, float] | Noise,
    weight_error: float,
) -> tuple[LayerResult, ...]:
    assert reference.layers
    errors = _measure(file, actual, encoded, x, renamed(reference.layers, reference.names))
    if isinstance(allowances, Noise):
        lossy = [layer.name for layer in file.layers if layer.lossy and layer.name in file.held]
        exact, rounded = map(graph_reference, (allowances.graph, noisy(allowances)))
        limits = _rounding_limits(file, actual, encoded, x, lossy, exact, rounded)
        allowances = {name: _ROUGH + float(found.max()) for name, found in limits.items()}
    results = _results(file, errors, allowances, weight_error, {})
    if (over := [r.name for r in results if not r.passed]) and reference.graph:
        graph, own = reference.graph.load(), reference.graph.names
        step = max(layer.step for layer in file.layers)
        forms = graph, shaken(graph, HALF_STEP * bool(weight_error), step)
        exact, rounded = (renamed(graph_reference(form, own), reference.names) for form in forms)
        limits = _rounding_limits(file, actual, encoded, x, over, exact, rounded)
        results = _results(file, errors, allowances, weight_error, limits)
    return results


def steps(layers: Sequence[Layer], held: Sequence[str]) -> Iterator[tuple[Layer, list[Layer]]]:
    """Each layer that a file holds, with those before it that it computes in the same step."""
    skipped: list[Layer] = []
    for layer in layers:
        if layer.name in held:
            yield layer, skipped
            skipped = []
        else:
            skipped.append(layer)


def groups(sizes: Mapping[str, int], most: int = _GROUP_VALUES) -> Iterator[list[str]]:
    """As many layers at a time as fit in a little memory."""
    group: list[str] = []
    for name in sizes:
        if group and sum(sizes[n] for n in [*group, name]) > most:
            yield group
            group = []
        group.append(name)
    if group:
        yield group


def _trials(
    file: Exposed, actual: Values, encoded: Array, names: Sequence[str]
) -> Iterator[tuple[Values, Values, bool]]:
    """What some of the layers are given and what they give, and whether they were forced."""
    for group in groups({name: actual[name].size for name in names}):
        yield actual, {name: actual[name] for name in group}, False
    active = [
        layer.name
        for layer, skipped in steps(file.layers, file.held)
        if layer.name in names
        and not layer.lossy
        and any(part.activation for part in [*skipped, layer])
    ]
    for group in groups({name: actual[name].size for name in active}):
        given, found = file.probe(encoded, actual, group)
        if found:
            yield given, found, True
        del given, found


def _measure(
    file: Exposed, actual: Values, encoded: Array, x: Floats, reference: LayerReference
) -> Errors:
    layers = {layer.name: layer for layer in file.layers}
    errors: Errors = {}
    for given, found, forced in _trials(file, actual, encoded, file.held):
        for name, expected in zip(found, reference(x, given, list(found)), strict=True):
            alone = forced and not layers[name].weighted
            error = channel_errors(layers[name], found[name], expected, alone)
            errors[name] = np.maximum(errors.get(name, 0), error)
        del given, found, expected  # before the next are made
    return errors


def _rounding_limits(
    file: Exposed,
    actual: Values,
    encoded: Array,
    x: Floats,
    names: Sequence[str],
    exact: LayerReference,
    rounded: LayerReference,
) -> Errors:
    """The error that rounding can give each channel of these layers, in the same trials."""
    layers = {layer.name: layer for layer in file.layers}
    limits: Errors = {}
    for given, found, forced in _trials(file, actual, encoded, names):
        pairs = zip(rounded(x, given, list(found)), exact(x, given, list(found)), strict=True)
        for name, (one, other) in zip(found, pairs, strict=True):
            moved = channel_errors(Layer(name), one, other, forced and not layers[name].weighted)
            moved = np.nan_to_num(moved, posinf=0)
            # A channel with few values may have moved little by chance.
            moved = np.maximum(moved, np.sqrt(np.mean(moved**2)) * (one[:, 0].size < _FEW))
            limits[name] = np.maximum(limits.get(name, 0), MARGIN * moved)
    return limits


def _results(
    file: Exposed,
    errors: Errors,
    allowances: Mapping[str, float],
    weight_error: float,
    rounding: Errors,
) -> tuple[LayerResult, ...]:
    results = []
    for layer, skipped in steps(file.layers, file.held):
        found = errors[layer.name]
        limit = ACTIVATION_LIMIT if layer.activation and not skipped else LIMIT + weight_error
        limit += 2 * layer.step  # Its input and its output are rounded.
        if layer.lossy:
            limit = allowances.get(layer.name, limit)
        found, limits = np.broadcast_arrays(found, np.maximum(limit, rounding.get(layer.name, 0)))
        worst, includes = int((found / limits).argmax()), tuple(part.name for part in skipped)
        results.append(
            LayerResult(layer.name, float(found[worst]), float(limits[worst]), worst, includes)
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
        errors = np.sqrt(
            errors / np.maximum(power, max(0 if alone else power.mean(), _LEAST_POWER))
        )
    return np.where(np.isnan(errors), np.inf, errors)


def mean_square(values: Floats) -> Array:
    """Of each channel. In float64, where no square of a float32 overflows."""
    axes = ascii_lowercase[: values.ndim]
    total = np.einsum(f"{axes},{axes}->b", values, values, dtype=np.float64)
    return np.asarray(total / (values.size // values.shape[1]))
