"""Running a model over a data set."""

from collections.abc import Iterator

import numpy as np

from polu_export.data.dataset import Dataset, Item, decode
from polu_export.package.contract import Contract
from polu_export.runtime.engine import Engine
from polu_export.util.arrays import Array, Floats, Runner
from polu_export.util.progress import progress


def stream_outputs(
    engine: Engine, dataset: Dataset, contract: Contract, label: str
) -> Iterator[Floats]:
    transform = contract.for_pictures()

    def work(items: list[Item], run: Runner) -> Floats:
        return run(contract.from_pixels(decode(items, transform)))

    with progress(label, len(dataset)) as advance:
        for outputs in engine.stream(work, dataset.items(), transform.chunk):
            yield outputs
            advance(len(outputs))


def run_dataset(engine: Engine, dataset: Dataset, contract: Contract, label: str) -> Floats:
    return np.concatenate(list(stream_outputs(engine, dataset, contract, label)))


def top_classes(outputs: Floats, contract: Contract, count: int) -> Array:
    """Each input's likeliest classes."""
    scores = contract.scores(outputs)
    if count == 1:
        best: Array = scores.argmax(axis=1)[:, None]
        return best
    return np.argsort(-scores, axis=1, kind="stable")[:, :count].copy()
