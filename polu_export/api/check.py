"""`check`: the gate, on the machine that will serve."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import onnx

from polu_export.api.choice import choose_files
from polu_export.api.environment import environment
from polu_export.api.options import CheckOptions, FileChoice
from polu_export.data.open import DataSource, take_data
from polu_export.errors import MismatchError, PoluError, explained
from polu_export.frontend.hints import Hints
from polu_export.graph.operators import is_quantized
from polu_export.graph.protos import without_bytes_input
from polu_export.package.artifacts import PLAIN, Artifact
from polu_export.package.manifest import GOLDEN, MANIFEST
from polu_export.package.read import Package, is_in_package, open_package
from polu_export.package.results import FileResult, Report
from polu_export.parity.exposed import ExposedGraph
from polu_export.parity.gate import Gate, describe_differences
from polu_export.parity.golden import load_record, make_golden
from polu_export.parity.real import make_real
from polu_export.parity.reference import Reference, SourceGraph, graph_reference
from polu_export.runtime.backends import Backend
from polu_export.runtime.backends.onnx import Level, Session, find_provider
from polu_export.runtime.engine import AnyBatch, Engine
from polu_export.runtime.options import RunOptions
from polu_export.util.files import checksum
from polu_export.util.options import given, refuse_rest, spelled, take

if TYPE_CHECKING:
    from polu_export.frontend.source import Model


def check(
    package: str | os.PathLike[str], against: "Model | None" = None, **keywords: Any
) -> Report:
    """Check a package, or another tool's ONNX file, on this machine.

    `against` is a checkpoint, a torch module or a published model, and the keywords are the flags
    of `polu-export check`. Without `against`, ONNX files are checked without torch. Raises
    `MismatchError` if the contracts differ, and `PoluError` if the check cannot run.
    """
    data = take_data(take(CheckOptions, keywords).data, keywords)
    choice = take(FileChoice, keywords)
    run, hints, path = take(RunOptions, keywords), take(Hints, keywords), Path(package)
    refuse_rest(keywords)
    run = replace(run, provider=find_provider(run.provider))
    if against is None and (unused := given(hints)):
        raise PoluError(f"{spelled(next(iter(unused)))} applies only with --against")
    if path.is_file() and not is_in_package(path):
        if against is None:
            raise PoluError(f"{path} is in no package, so nothing vouches for it: pass --against")
        from polu_export.api.foreign import check_file

        report = check_file(path, against, hints, data, run)
    else:
        if path.is_file():
            path, choice = path.parent, replace(choice, files=(path.name, *choice.files))
        opened, reference = open_package(path), None
        for name in opened.manifest.files:
            opened.verify(name)
        if against is not None:
            from polu_export.api.against import reference_from

            reference = reference_from(against, hints, opened)
        report = check_package(opened, reference, data=data, choice=choice, run=run)
        against = path / GOLDEN if against is None else against
    facts = report.environment | environment()
    if isinstance(against, str | os.PathLike):
        file = Path(against)
        facts["reference"] = file.name if file.exists() else str(against)
        facts |= {"reference sha256": checksum(file)} if file.is_file() else {}
    return msgspec.structs.replace(report, environment=facts)


def check_package(
    package: Package,
    against: Reference | None = None,
    *,
    data: DataSource | None = None,
    choice: FileChoice = FileChoice(),  # noqa: B008 (It is frozen.)
    run: RunOptions = RunOptions(),  # noqa: B008
    level: Level = "all",
) -> Report:
    manifest, contract, record = package.manifest, package.manifest.contract, load_record(package)
    wanted, skipped = choose_files(package, choice)
    if record.contract and (found := describe_differences(contract, record.contract, "the export")):
        raise MismatchError(f"{MANIFEST} has been changed: {found}")
    if data is not None and against is None and PLAIN not in manifest.artifacts:
        raise PoluError(
            f"without {PLAIN.name}, nothing says what --data should give: pass --against"
        )
    dataset = None if data is None else data.open("test", or_other=True)
    reference = against or _own_reference(package)
    real = dataset and make_real(reference, dataset, contract)
    fingerprints = None if against else record.fingerprints or None
    provider = find_provider(run.provider)
    gate = Gate(reference, contract, real or None, fingerprints, provider, run.threads, level)
    fresh: dict[str, Any] = {}

    def verify(artifact: Artifact, gate: Gate) -> FileResult:
        goldens = record.goldens[artifact.key]
        if against and not artifact.lossy:
            for label in goldens.keys() - fresh:
                fresh[label] = make_golden(reference, goldens[label].inputs)
            goldens = {label: fresh[label] for label in goldens}
        recorded, accuracy = (
            manifest.parity.file(artifact.name),
            manifest.accuracy.get(artifact.key),
        )
        return gate.verify(artifact, package.read(artifact.name), goldens, accuracy, recorded)

    results = []
    if (
        against is None
        and PLAIN in manifest.artifacts
        and (real or any(a.format.shows_layers for a in wanted))
    ):
        # It is about to judge the others, so it is judged first, where it will do so.
        judge = verify(PLAIN, gate if PLAIN in wanted else replace(gate, provider="cpu", real=None))
        if judge.problem or PLAIN in wanted:
            results.append(judge)
        if judge.problem:
            gate = replace(gate, reference=replace(reference, layers=None, graph=None), real=None)
        wanted = [artifact for artifact in wanted if artifact is not PLAIN]
    results += [verify(artifact, gate) for artifact in wanted]
    facts = {"manifest sha256": checksum(package.folder / MANIFEST)}
    return Report(reference.name, provider, tuple(results), skipped, facts)


def _own_reference(package: Package) -> Reference:
    """With no checkpoint, the golden data vouches for `model.onnx`, and it for the others."""
    model = onnx.ModelProto()
    if PLAIN in package.manifest.artifacts:
        with explained(f"{PLAIN.name} is damaged"):
            model.ParseFromString(package.read(PLAIN.name))
            without_bytes_input(model)

    def load(threads: int) -> Backend:
        level: Level = "all" if is_quantized(model.graph.node) else "none"
        return AnyBatch(Session(model.SerializeToString(), threads, level=level), None)

    graph, quantized = (
        SourceGraph(lambda: model) if model.graph.node else None,
        is_quantized(model.graph.node),
    )
    layers, largest = graph_reference(model), max(ExposedGraph(model).sizes().values(), default=0)
    return Reference("golden data", Engine(load), layers, graph, None, quantized, largest)
