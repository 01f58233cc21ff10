"""What a lossy file loses against its float model.

Half a point is one answer in 200, so counting changed answers cannot show it on a few pictures.
But every picture shows how far the file moves its margin, which is the lead of the float model's
answer over the next. Let a quarter of the margins lie below q, evenly spread, and let an answer be
certain from q on and a toss-up at 0. Noise e then costs e^2 / (16 q^2) of the pictures.
"""

from collections.abc import Sequence

import numpy as np

from polu_export.data.dataset import Rows
from polu_export.package.contract import Contract
from polu_export.package.results import LossyResult
from polu_export.util.arrays import Array, Floats
from polu_export.util.statistics import chance_of

_RESAMPLES, _LEVEL = 400, 0.05
_CLASS_BUDGETS = 10  # One class may lose this many times the budget.
_FEW_NUMBERS = 16  # So few outputs each mean something, and are judged one by one.
_TINY = 1e-30


def judge(
    actual: Floats,
    expected: Floats,
    contract: Contract,
    max_drop: float,
    labels: Rows | None = None,
    benefit_of_doubt: bool = False,
) -> LossyResult:
    """Labels add evidence against a file, and none for it.

    The whole interval must lie within the budget or, with `benefit_of_doubt`, some of it.
    """
    same, count = contract.same_answers(actual, expected), len(expected)
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    draws[0] = np.arange(count)
    losses, faults = np.zeros(_RESAMPLES), []
    float_top1 = top1 = None
    as_numbers = contract.task in ("features", "binary")
    if contract.task != "features":
        after, before = (_logits(outputs, contract) for outputs in (actual, expected))
        margins, left = _margins(after, before, contract.task == "multi-label")
        losses = np.array([100 * _costs(margins[rows], left[rows]).mean() for rows in draws])
        after, before = _answers(after, contract), _answers(before, contract)
        costs = _costs(margins, left)
        faults = _class_faults(after, before, costs, labels, contract.names, max_drop)
        as_numbers |= bool((before == before[0]).all())  # Its answers tell no pictures apart.
        if labels is not None:
            after, before = after[np.arange(count), labels], before[np.arange(count), labels]
            float_top1, top1 = 100 * float(before.mean()), 100 * float(after.mean())
            faults += _measured_fault(after, before, max_drop)
    if as_numbers:
        losses = np.maximum(losses, _lost_correlation(actual, expected, draws))
    low, high = np.quantile(losses, [_LEVEL, 1 - _LEVEL]).tolist()
    if (low if benefit_of_doubt else high) > max_drop:
        faults.insert(0, f"loses up to {high:.2f} points, past --max-drop {max_drop:g}")
    return LossyResult(
        count,
        100 * float(same.mean()),
        float_top1,
        top1,
        max_drop,
        loss=float(losses[0]),
        interval=(min(low, float(losses[0])), max(high, float(losses[0]))),
        fault=next(iter(faults), None),
    )


def _logits(outputs: Floats, contract: Contract) -> Array:
    """[pictures, classes]. With labels of their own, the logarithm of each one's odds."""
    values: Array = outputs.astype(np.float64)
    if contract.values != "logits":
        chances = np.exp(values) if contract.values == "log-probabilities" else values
        values = np.log(chances.clip(_TINY))
        if contract.task != "classes":
            values -= np.log((1 - chances).clip(2.0**-24))
    return np.hstack([np.zeros_like(values), values]) if contract.task == "binary" else values


def _answers(scores: Array, contract: Contract) -> Array:
    """[pictures, classes]: which classes each picture is given."""
    if contract.task == "multi-label":
        return scores > 0
    answers: Array = scores.argmax(1)[:, None] == np.arange(scores.shape[1])
    return answers


def _margins(after: Array, before: Array, independent: bool) -> tuple[Array, Array]:
    """The lead of the float model's answer, and what the file leaves of it."""
    if independent:
        return np.abs(before).min(1), (np.where(before > 0, after, -after)).min(1)
    own = before.argmax(1)[:, None] == np.arange(before.shape[1])
    leads = (scores[own] - np.where(own, -np.inf, scores).max(1) for scores in (before, after))
    return next(leads), next(leads)


def _costs(margins: Array, left: Array) -> Array:
    """Each picture's share of a lost answer: by its noise, or by its margin if it did change."""
    sure = max(float(np.quantile(margins, 0.25)), _TINY)
    # A wide margin moves further than a narrow one would, in proportion.
    noise = (margins - left) / np.maximum(sure, margins / 4)
    # That already counts the near ties that change, so a change weighs only as its margin grows.
    costs: Array = np.maximum(noise**2 / 16, (left < 0) * (margins / sure) ** 2).clip(max=1)
    return costs


def _class_faults(
    after: Array,
    before: Array,
    costs: Array,
    labels: Rows | None,
    names: Sequence[str],
    max_drop: float,
) -> list[str]:
    """A class is the pictures that the float model gives it, and then those with its label."""
    allowed, found = _CLASS_BUDGETS * max_drop / 100, []
    sizes, net = before.sum(0), before.sum(0) - after.sum(0)
    ruined = (costs * (before != after).any(1)) @ before > max(0.5, allowed) * sizes
    views = [(sizes, np.where(ruined, (before & ~after).sum(0), net), ruined)]
    if labels is not None:
        own = labels[:, None] == np.arange(len(names))
        views.append((own.sum(0), (before & own).sum(0) - (after & own).sum(0), ruined & False))
    for sizes, lost, plain in views:
        for i in np.flatnonzero(lost > allowed * sizes).tolist():
            if plain[i] or chance_of(lost[i], sizes[i], allowed) < _LEVEL / np.count_nonzero(sizes):
                found.append(f"loses {lost[i]} of the {sizes[i]} pictures of the class {names[i]}")
    return found


def _measured_fault(after: Array, before: Array, max_drop: float) -> list[str]:
    lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
    drop = 100 * (lost - gained) / len(before)
    if drop > max_drop and chance_of(lost, lost + gained) < _LEVEL:
        return [f"loses {drop:.2f} points by the labels, past --max-drop {max_drop:g}"]
    return []


def _lost_correlation(actual: Floats, expected: Floats, draws: Array) -> Array:
    """In points, for each draw: half the error's power over the power of what varies."""
    after, before = (values.reshape(len(values), -1) for values in (actual, expected))
    errors, spreads = np.square(after - before), np.square(before - before.mean(0, np.float64))
    if before.shape[1] > _FEW_NUMBERS:
        errors, spreads = errors.sum(1, keepdims=True), spreads.sum(1, keepdims=True)
    # An output that never varies may still be rounded to three digits.
    least = np.square(before).mean() * before.shape[1] / spreads.shape[1] * 1e-6 + _TINY
    shares = [
        (errors[rows].mean(0) / np.maximum(spreads[rows].mean(0), least)).max() for rows in draws
    ]
    lost: Array = np.minimum(100, 50 * np.array(shares))
    return lost
