"""Judging a whole file by its outputs.

PoLU's slope is unbounded at zero, so a few rounding errors grow large and no fixed tolerance
fits. The limits are what the reference itself moves by when its input is jittered.
"""

from collections.abc import Callable

import numpy as np

from polu_export.errors import PoluError
from polu_export.package.contract import Contract
from polu_export.package.results import Limits, LogitResult
from polu_export.util.arrays import Array, Floats, Runner

# On inputs in 0 to 1. The first is about the rounding error of the least exact layer that we write.
MEDIAN_JITTER, LARGEST_JITTER = 2e-6, 1e-4
BYTE_JITTER = 1 / 255  # for a source in 8 bits, where it draws every rounding anew
MARGIN = 4.0
_JITTERED_VALUES = 2**20  # One large input averages as much noise as many small ones.
_NOT_FINITE = "the network itself gives non-finite logits (NaN or infinity)"


def logit_errors(actual: Array, expected: Array) -> Array:
    """Each input's largest error: infinite for NaN or a wrong shape."""
    if actual.shape != expected.shape:
        return np.full(len(expected), np.inf)
    with np.errstate(invalid="ignore"):
        errors: Array = _largest(actual - expected).astype(np.float64)
    return np.where(np.isnan(errors), np.inf, errors)


def _largest(values: Array) -> Array:
    largest: Array = np.abs(values).reshape(len(values), -1).max(axis=1)
    return largest


def measure_limits(reference: Runner, inputs: Floats, expected: Floats, quantized: bool) -> Limits:
    if not np.isfinite(expected).all():
        raise PoluError(_NOT_FINITE)
    count = max(1, _JITTERED_VALUES // inputs[0].size)
    inputs, jittered = inputs[:count], expected[:count]
    noise = np.random.default_rng(0).standard_normal(inputs.shape, np.float32)

    def limit(jitter: float, summary: Callable[[Array], float]) -> float:
        moved = summary(logit_errors(reference(inputs + np.float32(jitter) * noise), jittered))
        # A network may ignore its input altogether, and its last layer still rounds.
        return float(MARGIN * moved + jitter / 4 * summary(_largest(expected)))

    jitters = (BYTE_JITTER, BYTE_JITTER) if quantized else (MEDIAN_JITTER, LARGEST_JITTER)
    limits = Limits(limit(jitters[0], np.median), limit(jitters[1], np.max))
    if not np.isfinite([limits.median, limits.largest]).all():
        raise PoluError(_NOT_FINITE)
    return limits


def within_rounding(limits: Limits, moved: Floats) -> Limits:
    """`moved` is what rounding inside the network moves its outputs by."""
    sizes = MARGIN * _largest(np.nan_to_num(moved, nan=0, posinf=0, neginf=0))
    return Limits(
        max(limits.median, float(np.median(sizes))), max(limits.largest, float(sizes.max()))
    )


def compare_logits(
    label: str, actual: Array, expected: Array, limits: Limits | None, contract: Contract
) -> LogitResult:
    errors = logit_errors(actual, expected)
    same = actual.shape == expected.shape and contract.same_answers(actual, expected)
    figures = 100 * np.mean(same), np.median(errors), errors.max()
    return LogitResult(label, len(errors), *map(float, figures), limits)  # type: ignore[call-arg, arg-type]
