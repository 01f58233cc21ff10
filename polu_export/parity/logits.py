"""Judging a whole file by its logits.

PoLU's slope is unbounded at zero, so rounding errors have a long tail and no fixed tolerance
fits. The limits are what the reference itself moves by when its input is jittered.
"""

from collections.abc import Callable

import numpy as np

from polu_export.errors import PoluError
from polu_export.package.results import Limits, LogitResult
from polu_export.util.arrays import Array, Floats, Runner

# On inputs in 0 to 1. The first is about the rounding error of the least exact layer that we write.
MEDIAN_JITTER, LARGEST_JITTER = 2e-6, 1e-4
MARGIN = 4.0


def logit_errors(actual: Array, expected: Array) -> Array:
    """Each input's largest error: infinite for NaN or a wrong shape."""
    if actual.shape != expected.shape:
        return np.full(len(expected), np.inf)
    with np.errstate(invalid="ignore"):
        errors: Array = np.abs(actual.astype(np.float64) - expected).max(axis=1)
    return np.where(np.isnan(errors), np.inf, errors)


def measure_limits(reference: Runner, inputs: Floats, expected: Floats) -> Limits:
    if not np.isfinite(expected).all():
        raise PoluError("the network itself gives non-finite logits (NaN or infinity)")
    noise = np.random.default_rng(0).standard_normal(inputs.shape, np.float32)

    def limit(jitter: float, summary: Callable[[Array], float]) -> float:
        moved = summary(logit_errors(reference(inputs + np.float32(jitter) * noise), expected))
        # A network may ignore its input altogether, and its last layer still rounds.
        return float(MARGIN * moved + jitter / 4 * summary(np.abs(expected).max(axis=1)))

    limits = Limits(limit(MEDIAN_JITTER, np.median), limit(LARGEST_JITTER, np.max))
    if not np.isfinite([limits.bulk, limits.tail]).all():
        raise PoluError("the network itself gives non-finite logits (NaN or infinity)")
    return limits


def compare_logits(
    label: str, actual: Array, expected: Array, limits: Limits | None
) -> LogitResult:
    errors = logit_errors(actual, expected)
    same = actual.shape == expected.shape and actual.argmax(axis=1) == expected.argmax(axis=1)
    agreement, bulk, tail = 100 * np.mean(same), np.median(errors), errors.max()
    return LogitResult(label, len(errors), float(agreement), float(bulk), float(tail), limits)
