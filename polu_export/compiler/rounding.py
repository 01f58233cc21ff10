"""A layer's weights as 8-bit integers, rounded so that their errors cancel."""

from dataclasses import dataclass

import numpy as np

from polu_export.compiler.calibrate import Range
from polu_export.compiler.linear import Linear
from polu_export.util.arrays import Array

# x86 without VNNI adds two byte products in 16 bits, and saturates. 2 * 255 * 64 just fits.
MAX_WEIGHT = 64
_ROOM = 2**29  # for the products, and as much again for the bias, in a sum of 32 bits
_BLOCK = 64


@dataclass(frozen=True)
class Rounded:
    """The layer gives `step * (weights @ codes) + bias`, where codes count from their zero."""

    weights: Array  # int8, in the kernel's shape
    step: Array  # of each output
    bias: Array


def weight_steps(layer: Linear, scale: Array, largest: int | None = None) -> Array:
    """For inputs in steps of `scale`. No input can make a sum overflow."""
    sizes = np.abs(layer.taps) * layer.by_input(scale)[:, :, None]
    least = np.maximum(255 * sizes.sum((1, 2)), np.abs(layer.bias)) / _ROOM
    steps: Array = np.maximum(sizes.max((1, 2)) / (largest or MAX_WEIGHT), least).clip(1e-30)
    return steps


def round_layer(
    layer: Linear, seen: Range, scale: Array, step: Array, largest: int, keep_bias: bool = False
) -> Rounded:
    """Each weight's rounding error is handed to those that see much the same input.

    Those are the same pixel's other channels, by their correlations (as in GPTQ, by Frantar and
    others), and the next tap. The error's average goes into the bias, unless that is to be kept.
    """
    scales, coverage = layer.by_input(scale), layer.coverage()
    exact = (layer.taps * (scales / step[:, None])[:, :, None]).astype(np.float32)
    sharing = _sharing(layer, seen, scale, keep_bias)
    # On a map so small that taps mostly see padding, an error would not cancel.
    likeness = seen.likeness * (coverage.min() > 0.5)
    weights, carried = np.empty_like(exact), np.zeros(exact.shape[:2], np.float32)
    for tap in range(exact.shape[2]):
        wanted = exact[:, :, tap] + carried
        weights[:, :, tap] = _round_channels(wanted, sharing, largest)
        carried = (wanted - weights[:, :, tap]) * np.float32(likeness)
    error = ((weights - exact) @ coverage * layer.by_input(seen.mean) / scales).sum(1) * step
    rounded = weights.reshape(layer.kernel.shape).astype(np.int8)
    return Rounded(rounded, step, layer.bias if keep_bias else layer.bias - error)


def _sharing(layer: Linear, seen: Range, scale: Array, keep_bias: bool) -> Array | None:
    """Row i says what share of channel i's error each later channel can make up for."""
    if seen.moment is None or layer.groups > 1:
        return None
    moment = seen.moment.astype(np.float64)
    moment = moment if keep_bias else moment - np.outer(seen.mean, seen.mean)
    moment = moment / np.outer(*[np.broadcast_to(scale, len(moment))] * 2)
    # The fewer pixels it rests on, the less a correlation is trusted.
    own = np.abs(np.diag(moment))
    doubt = own * len(own) / seen.rows + 0.02 * (own.mean() + np.mean(seen.power / scale**2) / 10)
    try:
        lower = np.linalg.cholesky((moment + np.diag(doubt + 1e-30))[::-1, ::-1])
    except np.linalg.LinAlgError:  # The mean of all pixels is not quite that of the drawn ones.
        return None
    upper = lower[::-1, ::-1]
    sharing: Array = (upper / np.diag(upper)).astype(np.float32)
    return sharing


def _round_channels(wanted: Array, sharing: Array | None, largest: int) -> Array:
    if sharing is None:
        return np.asarray(np.rint(wanted).clip(-largest, largest))
    exact = np.ascontiguousarray(wanted.T)
    errors = np.empty_like(exact)
    for first in range(0, len(exact), _BLOCK):
        block = slice(first, first + _BLOCK)
        targets = exact[block] + sharing[:first, block].T @ errors[:first]
        for i, target in enumerate(targets, start=first):
            target += sharing[first:i, i] @ errors[first:i]
            errors[i] = exact[i] - np.rint(target).clip(-largest, largest)
    return np.asarray(np.rint(exact - errors).T)
