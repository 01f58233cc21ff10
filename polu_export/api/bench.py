"""`bench`: timing the files of a package."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec
import numpy as np

from polu_export.api.choice import choose_files
from polu_export.api.options import BenchOptions, FileChoice
from polu_export.data.open import take_data
from polu_export.data.synthetic import synthetic_inputs
from polu_export.errors import PoluError
from polu_export.package.read import open_package
from polu_export.runtime.engine import open_engine
from polu_export.runtime.evaluation import Evaluation, evaluate
from polu_export.runtime.options import RunOptions
from polu_export.runtime.timing import interleave
from polu_export.util.options import refuse_rest, take

_MAX_BATCH_VALUES = 2**29
_MAX_SECONDS = 3600


class Accuracy(msgspec.Struct, frozen=True, omit_defaults=True):
    images: int
    top1: float  # percent
    top5: float
    warning: str | None = None


class Timing(msgspec.Struct, frozen=True):
    file: str
    size: int
    median_ms: float  # at batch 1
    p99_ms: float
    calls: int  # that the two latencies rest on
    images_per_second: float
    accuracy: Accuracy | None


def bench(folder: str | os.PathLike[str], **keywords: Any) -> tuple[list[Timing], dict[str, str]]:
    """The timings, and why each other model file was not run."""
    options, choice = take(BenchOptions, keywords), take(FileChoice, keywords)
    run, package = take(RunOptions, keywords), open_package(folder)
    data = take_data(options.data, keywords)
    refuse_rest(keywords)
    contract, (artifacts, skipped) = package.manifest.contract, choose_files(package, choice)
    inputs = contract.encode(synthetic_inputs(contract.shape))
    if options.batch * inputs[0].size > _MAX_BATCH_VALUES:
        raise PoluError(f"a batch of {options.batch} passes the limit of 2 GiB: lower --batch")
    if options.seconds > _MAX_SECONDS:
        raise PoluError(f"--seconds must be at most {_MAX_SECONDS}")
    with ExitStack() as stack:
        engines = {
            a.name: stack.enter_context(
                open_engine(a, package.read(a.name), run.threads, run.provider)
            )
            for a in artifacts
        }
        scores = {}
        if data is not None:
            dataset = data.open("test").sample(options.limit)
            data.report_copies(dataset.split)
            scores = {
                name: _brief(evaluate(engine, dataset, contract))
                for name, engine in engines.items()
            }
        single, many = (
            interleave(
                {name: partial(engine, x) for name, engine in engines.items()}, options.seconds
            )
            for x in (inputs[:1], np.resize(inputs, (options.batch, *inputs.shape[1:])))
        )
    timings = [
        Timing(
            name,
            package.manifest.files[name].size,
            1000 * float(np.median(single[name])),
            1000 * float(np.percentile(single[name], 99)),
            len(single[name]),
            options.batch / float(np.median(many[name])),
            scores.get(name),
        )
        for name in engines
    ]
    return timings, skipped


def _brief(found: Evaluation) -> Accuracy:
    return Accuracy(found.images, found.top1, found.top5, found.warning)
