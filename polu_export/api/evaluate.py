"""`eval`: what a package's file or a source gets wrong."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from polu_export.api.environment import environment
from polu_export.api.options import EvalOptions
from polu_export.api.reports import machine
from polu_export.data.class_names import read_classes, renamed
from polu_export.data.open import Data, take_data
from polu_export.errors import PoluError, explained
from polu_export.frontend.hints import Hints
from polu_export.package.contract import Contract
from polu_export.package.read import is_in_package, open_artifact
from polu_export.runtime.answers import Answers, answer
from polu_export.runtime.engine import Engine, open_engine
from polu_export.runtime.evaluation import Evaluation, evaluation_of
from polu_export.runtime.options import RunOptions
from polu_export.runtime.release import compare_answers
from polu_export.util.options import given, refuse_rest, spelled, take


def evaluate(
    model: str | os.PathLike[str],
    data: Data,
    *,
    against: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    junit: str | os.PathLike[str] | None = None,
    describe: Callable[[str], None] = lambda _: None,
    **keywords: Any,
) -> Evaluation:
    """The keywords are the flags of `polu-export eval`, and those about a model are for `model`.

    `describe` is told what was found in `data`, before the work begins.
    """
    if junit and against is None:
        raise PoluError("--junit applies only with --against")
    page, xml = (Path(path) if path else None for path in (html, junit))
    machine.require_replaceable(xml, page)
    try:
        with explained("cannot evaluate"):
            new, old = _answers(model, against, data, describe, keywords)
    except PoluError as error:  # An earlier run's passing report must not be left standing.
        machine.write_failure(error, 0, environment(), xml, page)
        raise
    result = msgspec.structs.replace(evaluation_of(new), against=old and compare_answers(new, old))
    named = {"model": model, "against": against, "data": data}
    facts = {
        key: Path(path).name or str(path) for key, path in named.items() if path
    } | environment()
    if xml and result.against:
        machine.write_comparison(xml, result.against, facts)
    if page:
        from polu_export.api.reports.evaluation import write_evaluation

        write_evaluation(page, new, result, facts)
    return result


def _answers(
    model: str | os.PathLike[str],
    against: str | os.PathLike[str] | None,
    data: Data,
    describe: Callable[[str], None],
    keywords: dict[str, Any],
) -> tuple[Answers, Answers | None]:
    options, run = take(EvalOptions, keywords), take(RunOptions, keywords)
    hints, source = take(Hints, keywords), take_data(data, keywords)
    refuse_rest(keywords)
    assert source
    dataset = source.open("test").sample(options.limit)
    describe(dataset.describe())
    source.report_copies(dataset.split)
    # Both are opened first, so that a wrong name costs no time.
    new = _open(model, options.file, run, hints)
    old = None if against is None else _open(against, None, run, Hints())
    if old and (old[1].task == "multi-label") != (new[1].task == "multi-label"):
        raise PoluError("only one of the two models is multi-label, so they cannot be compared")

    def answers(engine: Engine, contract: Contract) -> Answers:
        with engine:
            return answer(engine, dataset, contract)

    return answers(*new), old and answers(*old)


def _open(
    model: str | os.PathLike[str], file: str | None, run: RunOptions, hints: Hints
) -> tuple[Engine, Contract]:
    others = given(hints).keys() - {"classes"}
    if is_in_package(Path(model)) and not (others and Path(model).is_file()):
        if others:
            raise PoluError(
                f"{spelled(min(others))} is settled in a package: pass one of its files"
            )
        return _open_package(Path(model), file, run, hints)
    if file:
        raise PoluError(f"--file chooses from a package, and {model} is not one")
    return _open_source(model, run, hints)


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
    from polu_export.frontend.trace import describe_source

    source = open_source(model, hints)
    return source.network.engine(run.threads, run.provider), describe_source(source)
