"""A few numbers for each channel of `model.onnx`, recorded once it has matched its source.

Without the source, `model.onnx` is the reference for the other files' layers. These show whether
it can still be trusted. Each layer is fed a fixed pattern, so again no error is inherited.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from polu_export.parity.layers import Errors, groups, mean_square
from polu_export.parity.reference import LayerReference
from polu_export.util.arrays import Array, Floats

Fingerprints = dict[str, Array]  # [channels, projections and root mean square], by layer
_PROJECTIONS = 4


@cache
def _noise() -> Floats:
    # A prime length, and the one generator whose stream NumPy promises never to change.
    return np.random.RandomState(0).uniform(-1, 1, 65521).astype(np.float32)


class _Patterns(Mapping[str, Floats]):
    """Made when they are asked for, since only a few are needed at a time."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes

    def __getitem__(self, name: str) -> Floats:
        return np.resize(_noise() - np.float32(1.0625), self._shapes[name])  # All below zero.

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def take_fingerprints(
    reference: LayerReference, x: Floats, shapes: Mapping[str, tuple[int, ...]]
) -> Fingerprints:
    given = _Patterns(shapes)
    found: Fingerprints = {}
    for group in groups({name: math.prod(shape) for name, shape in shapes.items()}):
        found.update(zip(group, map(_fingerprint, reference(x, given, group)), strict=True))
    return found


def _fingerprint(value: Floats) -> Array:
    value = np.nan_to_num(value, copy=False, posinf=0, neginf=0)
    rows = value.reshape(*value.shape[:2], -1)
    weights = np.resize(_noise(), (len(rows), rows.shape[2], _PROJECTIONS))
    sums = (rows @ weights).sum(axis=0) / math.sqrt(len(rows) * rows.shape[2])
    return np.column_stack([sums, np.sqrt(mean_square(value))]).astype(np.float32)


def compare_fingerprints(actual: Fingerprints, recorded: Fingerprints) -> Errors:
    errors = {}
    for name, found in actual.items():
        expected = recorded.get(name, found[:0]).astype(np.float64)
        if expected.shape != found.shape:
            errors[name] = np.array([np.inf])
            continue
        size = np.maximum(expected[:, -1], np.sqrt(np.mean(expected[:, -1] ** 2)) + 1e-30)
        errors[name] = np.sqrt(np.mean((found - expected) ** 2, axis=1)) / size
    return errors
