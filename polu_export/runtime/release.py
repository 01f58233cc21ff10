"""Whether a new model is worse than an old one, on the same pictures."""

import msgspec
import numpy as np

from polu_export.runtime.answers import Answers
from polu_export.util.arrays import Array
from polu_export.util.statistics import Interval, chance_of, difference_interval

_LEVEL = 0.025  # for the whole, and as much again shared among the classes


class Difference(msgspec.Struct, frozen=True):
    """In percent, and in points that the new model gains."""

    name: str
    images: int
    old: float
    new: float
    difference: float
    interval: Interval
    gained: int
    lost: int
    worse: bool  # beyond chance

    def describe(self) -> str:
        low, high = self.interval
        return (
            f"{self.new:.2f}% against {self.old:.2f}%: {self.difference:+.2f} points "
            f"({low:+.2f} to {high:+.2f}), {self.gained} pictures gained and {self.lost} lost"
        )


class Change(msgspec.Struct, frozen=True):
    place: int
    image: str
    label: str
    old: str
    new: str
    effect: str  # lost, gained, or still wrong


class Comparison(msgspec.Struct, frozen=True):
    passed: bool
    overall: Difference
    classes: list[Difference]
    changed: list[Change]  # the lost ones first


def compare_answers(new: Answers, old: Answers) -> Comparison:
    """McNemar's exact test. The classes are the data's, so the models may number them otherwise."""
    after, before = new.right, old.right
    members: dict[str, list[int]] = {}
    for i, labels in enumerate(new.truth):
        for label in labels:
            members.setdefault(new.names[label], []).append(i)
    overall = _difference("all", after, before, _LEVEL)
    classes = [
        _difference(name, after[rows], before[rows], _LEVEL / len(members))
        for name, rows in members.items()
    ]
    effects = {"lost": before & ~after, "gained": after & ~before}
    pairs = zip(map(new.spelled, new.given), map(old.spelled, old.given), strict=True)
    effects["still wrong"] = ~after & ~before & np.array([one != other for one, other in pairs])
    places = [
        (i, effect) for effect, rows in effects.items() for i in np.flatnonzero(rows).tolist()
    ]
    names = new.dataset.names([i for i, _ in places])
    changed = [
        Change(
            i,
            name,
            new.spelled(new.truth[i]),
            old.spelled(old.given[i]),
            new.spelled(new.given[i]),
            effect,
        )
        for (i, effect), name in zip(places, names, strict=True)
    ]
    return Comparison(not any(d.worse for d in (overall, *classes)), overall, classes, changed)


def _difference(name: str, after: Array, before: Array, level: float) -> Difference:
    count, gained, lost = len(after), int((after & ~before).sum()), int((before & ~after).sum())
    return Difference(
        name,
        count,
        100 * float(before.mean()),
        100 * float(after.mean()),
        100 * (gained - lost) / count,
        difference_interval(gained, lost, count),
        gained,
        lost,
        lost > gained and chance_of(lost, lost + gained) < level,
    )
