"""`check` for an ONNX file that another tool exported."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from polu_export.data.open import DataSource
from polu_export.errors import MismatchError, PoluError, explained
from polu_export.frontend.hints import Hints
from polu_export.frontend.networks.of_onnx import OnnxNetwork
from polu_export.frontend.readers.dispatch import read_source
from polu_export.frontend.readers.kinds import identify
from polu_export.frontend.resolve import adapt, settle
from polu_export.frontend.source import Model, Source
from polu_export.frontend.trace import Traced, trace
from polu_export.graph.layers import LAYERS_KEY, Layer, encode_layers
from polu_export.package.results import FileResult, LayerResult, Report
from polu_export.parity.exposed import ExposedGraph
from polu_export.parity.gate import Gate
from polu_export.parity.golden import MAIN, make_goldens
from polu_export.parity.layers import judge_layers
from polu_export.parity.matching import match_layers
from polu_export.parity.real import make_real
from polu_export.runtime.evaluate import run_dataset
from polu_export.runtime.options import RunOptions
from polu_export.util.arrays import Floats
from polu_export.util.files import checksum


def check_file(
    path: Path, against: Model, hints: Hints, data: DataSource | None, run: RunOptions
) -> Report:
    """Both are given the same tensor. `--mean` and `--std` are applied in front of both."""
    if identify(path) != "onnx":
        raise PoluError(f"{path} is neither a package nor an ONNX file")
    start, file, own = time.perf_counter(), read_source(path, Hints()), read_source(against, hints)
    theirs, shape = file.facts, own.facts.shape
    if theirs.shape and shape and shape != theirs.shape and not own.network.any_size:
        raise MismatchError(
            f"{path.name} takes {list(theirs.shape)}, and the checkpoint {list(shape)}"
        )
    source = settle(own, replace(hints, input_shape=hints.input_shape or theirs.shape))
    facts = source.facts
    if theirs.classes and facts.classes and theirs.classes.names != facts.classes.names:
        raise MismatchError(f"{path.name} and the checkpoint have different class names")
    file = file.knowing(shape=facts.shape, output_key=_output_key(file, facts.output_key))
    if not source.network.standardizes and not file.network.standardizes:
        bgr = facts.bgr if theirs.bgr is None else theirs.bgr
        file = file.knowing(unit_range=facts.unit_range, mean=facts.mean, std=facts.std, bgr=bgr)
    ours, file = trace(adapt(source)), adapt(file)
    contract, golden = ours.contract, make_goldens(ours.reference, ours.contract)[MAIN]
    with (
        explained(f"{path.name} does not run"),
        file.network.engine(run.threads, run.provider, "all") as engine,
    ):
        gate = Gate(ours.reference, contract, provider=run.provider)
        logits = [gate.compare(MAIN, engine(golden.inputs), golden.logits, golden)]
        if data is not None:
            real = make_real(ours.reference, data.open("test", or_other=True), contract)
            actual = run_dataset(engine, real.dataset, contract, f"Checking {path.name}")
            logits.append(gate.compare_real(actual, real))
    passed = not any(result.problem for result in logits)
    layers = _by_layer(ours, file, golden.inputs[:2], passed)
    seconds = round(time.perf_counter() - start, 3)
    result = FileResult(path.name, tuple(logits), layers, None, checksum(path), seconds)
    return Report(ours.reference.name, run.provider, (result,))


def _output_key(file: Source, key: str | None) -> str | None:
    assert isinstance(file.network, OnnxNetwork)
    outputs = [value.name for value in file.network.model.graph.output]
    return key if key in outputs or (len(outputs) > 1 and str(key).isdecimal()) else None


def _by_layer(ours: Traced, file: Source, x: Floats, passed: bool) -> tuple[LayerResult, ...]:
    """Nothing, if no layer but the last can be matched."""
    try:
        theirs = ExposedGraph(ir.to_proto(trace(file).canonical.model))
        x = np.resize(x, (ours.reference.batch or len(x), *x.shape[1:]))
        own = ExposedGraph(ir.to_proto(ours.canonical.model))
        with explained("cannot match layers"):
            matches = match_layers(own, theirs, x, only_close=passed)
    except PoluError:
        return ()
    if len(matches) == 1 or not ours.reference.layers:
        return ()
    renamed = _renamed(theirs, matches, own.layers)
    return judge_layers(renamed, x, x, ours.reference, {})[0]


def _renamed(theirs: ExposedGraph, matches: dict[str, str], layers: list[Layer]) -> ExposedGraph:
    """Their graph with our names, as if we had written it."""
    model = theirs.model
    made = {name for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [matches.get(n, f"{n}@theirs") if n in made and n else n for n in names]
    onnx.helper.set_model_props(model, {LAYERS_KEY: encode_layers(layers)})
    return ExposedGraph(model)
