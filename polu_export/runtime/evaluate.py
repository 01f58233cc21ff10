"""Running a model over a data set."""

from collections.abc import Iterator

import msgspec
import numpy as np

from polu_export.data.open import Dataset
from polu_export.errors import PoluError
from polu_export.package.manifest import Contract
from polu_export.util.arrays import Array, Floats, Runner
from polu_export.util.progress import progress


class Accuracy(msgspec.Struct, frozen=True):
    images: int
    top1: float  # percent
    top5: float


def stream_logits(
    runner: Runner, dataset: Dataset, contract: Contract, label: str
) -> Iterator[Floats]:
    with progress(label, len(dataset)) as advance:
        for batch in contract.batches(dataset):
            yield runner(batch)
            advance(len(batch))


def run_dataset(runner: Runner, dataset: Dataset, contract: Contract, label: str) -> Floats:
    return np.concatenate(list(stream_logits(runner, dataset, contract, label)))


def top_classes(runner: Runner, dataset: Dataset, contract: Contract, label: str) -> Array:
    """Each image's five likeliest classes."""
    best = []
    for logits in stream_logits(runner, dataset, contract, label):
        if not np.isfinite(logits).all():
            raise PoluError("the network gives non-finite logits (NaN or infinity)")
        best.append(np.argsort(-logits, axis=1, kind="stable")[:, :5].copy())
    return np.concatenate(best)


def accuracy(runner: Runner, dataset: Dataset, contract: Contract) -> Accuracy:
    labels = dataset.labels_for(contract.classes, contract.class_count)
    hits = top_classes(runner, dataset, contract, "Evaluating") == labels[:, None]
    return Accuracy(
        len(labels), float(100 * hits[:, 0].mean()), float(100 * hits.any(axis=1).mean())
    )
