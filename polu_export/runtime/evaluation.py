"""What a model gets wrong: by class, by pair of classes and by picture."""

from collections import Counter
from collections.abc import Iterable

import msgspec
import numpy as np

from polu_export.data.dataset import Dataset
from polu_export.package.contract import Contract
from polu_export.runtime.answers import Answers, answer
from polu_export.runtime.engine import Engine
from polu_export.runtime.release import Comparison
from polu_export.util.statistics import Interval, share_interval

_CONFUSIONS, _WORST = 20, 24
_WARNINGS = {
    None: "these images are not a test split, so the model may have been trained on them",
    "validation": "these are validation images, by which training may have chosen the model",
}


class ClassResult(msgspec.Struct, frozen=True):
    name: str
    images: int
    given: int  # how many pictures the model gave it
    recall: float | None  # None without pictures
    recall_interval: Interval | None
    precision: float | None  # None if it is never given


class Confusion(msgspec.Struct, frozen=True):
    label: str
    taken_for: str
    images: int


class Bin(msgspec.Struct, frozen=True):
    answers: int
    stated: float  # their mean probability
    right: float


class Mistake(msgspec.Struct, frozen=True):
    place: int  # among the images
    image: str
    label: str
    answer: str
    probability: float  # of the likeliest class


class Evaluation(msgspec.Struct, frozen=True, omit_defaults=True):
    """Shares are in percent, and intervals hold the true value with a chance of 95%."""

    images: int
    top1: float
    top5: float
    top1_interval: Interval
    mean_recall: float
    classes: list[ClassResult]
    confusions: list[Confusion]
    calibration_error: float  # the mean gap between what it states and what is right
    reliability: list[Bin]
    worst: list[Mistake]
    all_labels_right: float | None = None  # for a multi-label model
    all_labels_interval: Interval | None = None
    warning: str | None = None
    against: Comparison | None = None


def evaluation_of(answers: Answers) -> Evaluation:
    count, right, (sizes, stated, came) = len(answers.truth), answers.right, answers.bins
    classes, first = _by_class(answers), int((answers.ranks == 0).sum())
    confusions = answers.mistakes().most_common(_CONFUSIONS)
    worst = [i for i in np.argsort(-answers.surprise, kind="stable").tolist() if not right[i]][
        :_WORST
    ]
    return Evaluation(
        count,
        100 * first / count,
        100 * float((answers.ranks < 5).mean()),
        share_interval(first, count),
        float(np.mean([c.recall for c in classes if c.recall is not None] or 0)),
        classes,
        [Confusion(answers.names[a], answers.names[b], n) for (a, b), n in confusions],
        100 * float(np.abs(stated - came).sum() / sizes.sum()),
        [Bin(int(n), 100 * s / n, 100 * c / n) for n, s, c in answers.bins.T.tolist() if n],
        [
            Mistake(
                i,
                name,
                answers.spelled(answers.truth[i]),
                answers.spelled(answers.given[i]),
                100 * float(answers.sureness[i]),
            )
            for i, name in zip(worst, answers.dataset.names(worst), strict=True)
        ],
        100 * float(right.mean()) if answers.several else None,
        share_interval(int(right.sum()), count) if answers.several else None,
        _WARNINGS.get(answers.dataset.split),
    )


def _by_class(answers: Answers) -> list[ClassResult]:
    """Those that the data has, or that the model gives."""

    def counted(labels: Iterable[Iterable[int]]) -> Counter[int]:
        return Counter(label for own in labels for label in own)

    sizes, given = counted(answers.truth), counted(answers.given)
    found = counted(set(a) & set(b) for a, b in zip(answers.truth, answers.given, strict=True))
    return [
        ClassResult(
            answers.names[i],
            sizes[i],
            given[i],
            100 * found[i] / sizes[i] if sizes[i] else None,
            share_interval(found[i], sizes[i]) if sizes[i] else None,
            100 * found[i] / given[i] if given[i] else None,
        )
        for i in sorted(sizes | given)
    ]


def evaluate(engine: Engine, dataset: Dataset, contract: Contract) -> Evaluation:
    return evaluation_of(answer(engine, dataset, contract))
