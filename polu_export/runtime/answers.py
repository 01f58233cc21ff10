"""A model's answer to each picture of a labelled data set."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from polu_export.data.dataset import Dataset
from polu_export.package.contract import Contract
from polu_export.runtime.engine import Engine
from polu_export.runtime.evaluate import stream_outputs, top_classes
from polu_export.util.arrays import Array

_BINS = 10
Labels = tuple[int, ...]  # of one picture: one class, or any number for a multi-label model


@dataclass(frozen=True)
class Answers:
    dataset: Dataset
    names: tuple[str, ...]
    several: bool  # whether each class has a probability of its own
    truth: list[Labels]
    given: list[Labels]
    ranks: Array  # of each picture's first true class among the five likeliest, or 5
    sureness: Array  # the probability of the likeliest class
    surprise: Array  # how far the probability that is most wrong lies from the truth
    bins: Array  # by tenths of probability: how many were stated, their sum, how many came true

    @property
    def right(self) -> Array:
        return np.array([one == other for one, other in zip(self.truth, self.given, strict=True)])

    def spelled(self, labels: Labels) -> str:
        return ", ".join(self.names[i] for i in labels) or "none"

    def mistakes(self) -> Counter[tuple[int, int]]:
        """How often each class was missed where each other was wrongly given."""
        pairs = zip(map(set, self.truth), map(set, self.given), strict=True)
        return Counter((a, b) for true, said in pairs for a in true - said for b in said - true)


def answer(engine: Engine, dataset: Dataset, contract: Contract) -> Answers:
    """Keeps a few numbers for each picture, however many classes there are."""
    contract.for_pictures()
    several = contract.task == "multi-label"
    truth = contract.label_sets_of(dataset)
    given: list[Labels] = []
    columns, bins = [], np.zeros((3, _BINS))
    for outputs in stream_outputs(engine, dataset, contract, "Evaluating"):
        contract.require_finite(outputs)
        chances, best = contract.probabilities(outputs), top_classes(outputs, contract, 5)
        true, rows = np.zeros(chances.shape, bool), np.arange(len(outputs))
        for row, labels in zip(true, truth[len(given) : len(given) + len(true)], strict=True):
            row[list(labels)] = True
        hits, sureness = np.take_along_axis(true, best, axis=1), chances[rows, best[:, 0]]
        ranks = np.where(hits.any(1), hits.argmax(1), 5)
        columns.append(np.stack([ranks, sureness, np.abs(chances - true).max(1)]))
        stated, came = (chances.ravel(), true.ravel()) if several else (sureness, hits[:, 0])
        at = (stated * _BINS).astype(int).clip(0, _BINS - 1)
        bins += [np.bincount(at, weights, _BINS) for weights in (None, stated, came)]
        said = map(np.flatnonzero, chances > 0.5) if several else best[:, :1]
        given += [tuple(labels.tolist()) for labels in said]
    ranks, sureness, surprise = np.hstack(columns)
    return Answers(dataset, contract.names, several, truth, given, ranks, sureness, surprise, bins)
