"""`eval`: the accuracy of a package's file or of a source."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from polu_export.api.options import EvalOptions
from polu_export.data.class_names import read_classes, renamed
from polu_export.data.open import Data, take_data
from polu_export.errors import PoluError
from polu_export.frontend.hints import Hints
from polu_export.package.contract import Contract
from polu_export.package.read import is_in_package, open_artifact
from polu_export.runtime.engine import Engine, open_engine
from polu_export.runtime.evaluate import Accuracy, accuracy
from polu_export.runtime.options import RunOptions
from polu_export.util.options import given, refuse_rest, spelled, take


def evaluate(
    model: str | os.PathLike[str],
    data: Data,
    *,
    describe: Callable[[str], None] = lambda _: None,
    **keywords: Any,
) -> Accuracy:
    """`describe` is told what was found in `data`, before the work begins."""
    options, run = take(EvalOptions, keywords), take(RunOptions, keywords)
    hints, source = take(Hints, keywords), take_data(data, keywords)
    refuse_rest(keywords)
    assert source
    dataset, others = source.open("test").sample(options.limit), given(hints).keys() - {"classes"}
    describe(dataset.describe())
    source.report_copies(dataset.split)
    if is_in_package(Path(model)) and not (others and Path(model).is_file()):
        if others:
            raise PoluError(
                f"{spelled(min(others))} is settled in a package: pass one of its files"
            )
        engine, contract = _open_package(Path(model), options.file, run, hints)
    elif options.file:
        raise PoluError(f"--file chooses from a package, and {model} is not one")
    else:
        engine, contract = _open_source(model, run, hints)
    with engine:
        return accuracy(engine, dataset, contract)


def _open_package(
    path: Path, file: str | None, run: RunOptions, hints: Hints
) -> tuple[Engine, Contract]:
    package, artifact = open_artifact(path, file)
    contract = package.manifest.contract
    if hints.classes is not None:
        classes = renamed(contract.named_classes, read_classes(hints.classes))
        contract = msgspec.structs.replace(contract, classes=classes.names, class_ids=classes.ids)
    return open_engine(artifact, package.read(artifact.name), run.threads, run.provider), contract


def _open_source(
    model: str | os.PathLike[str], run: RunOptions, hints: Hints
) -> tuple[Engine, Contract]:
    from polu_export.frontend.resolve import open_source
    from polu_export.frontend.running import source_engine
    from polu_export.frontend.trace import describe_source

    source = open_source(model, hints)
    return source_engine(source, run.threads, run.provider), describe_source(source)
