"""Timing the files of a package."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec
import numpy as np

from polu_export.data.open import open_dataset
from polu_export.data.synthetic import synthetic_inputs
from polu_export.errors import PoluError
from polu_export.package.read import open_package
from polu_export.runtime.evaluate import Accuracy, accuracy
from polu_export.runtime.files import open_runner
from polu_export.runtime.session import CPU
from polu_export.util.progress import progress

_ROUNDS = 5
_MAX_BATCH_VALUES = 2**29


class Timing(msgspec.Struct, frozen=True):
    file: str
    size: int
    median_ms: float  # at batch 1
    p99_ms: float
    calls: int  # that the two latencies rest on
    images_per_second: float
    accuracy: Accuracy | None


def interleave(
    jobs: Mapping[str, Callable[[], object]],
    seconds: float,
    rounds: int = _ROUNDS,
    pause: float = 0,
) -> dict[str, list[float]]:
    """Seconds per call. The jobs take turns, so that a busy moment falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for job in jobs.values():
        job()
    with progress("Timing", rounds * len(jobs)) as advance:
        for _ in range(rounds):
            for name, job in jobs.items():
                time.sleep(pause)
                start = now = time.perf_counter()
                while now == start or now - start < seconds / rounds:
                    job()
                    before, now = now, time.perf_counter()
                    times[name].append(now - before)
                advance(1)
    return times


def bench(
    folder: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    files: Sequence[str] = (),
    batch: int = 64,
    seconds: float = 2.0,
    threads: int | None = None,
    provider: str = CPU,
) -> list[Timing]:
    package = open_package(folder)
    contract, names = (
        package.manifest.contract,
        map(package.model, files or package.manifest.models),
    )
    inputs = synthetic_inputs(contract.shape)
    if batch * inputs[0].size > _MAX_BATCH_VALUES:
        raise PoluError(f"a batch of {batch} passes the limit of 2 GiB: lower --batch")
    runners = {name: open_runner(package.path(name), threads, provider) for name in names}
    scores = {}
    if data is not None:
        dataset = open_dataset(data, "test").sample(limit)
        scores = {name: accuracy(run, dataset, contract) for name, run in runners.items()}
    single, many = (
        interleave({name: partial(run, x) for name, run in runners.items()}, seconds)
        for x in (inputs[:1], np.resize(inputs, (batch, *contract.shape)))
    )
    return [
        Timing(
            name,
            package.manifest.files[name].size,
            1000 * float(np.median(single[name])),
            1000 * float(np.percentile(single[name], 99)),
            len(single[name]),
            batch / float(np.median(many[name])),
            scores.get(name),
        )
        for name in runners
    ]
