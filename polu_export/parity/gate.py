"""The gate that both `export` and `check` put files through."""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import msgspec
import numpy as np

from polu_export.data.dataset import Dataset
from polu_export.errors import explained
from polu_export.graph.protos import weights_aside, without_bytes_input
from polu_export.package.artifacts import MAX_DROP, PLAIN, Artifact
from polu_export.package.contract import Contract
from polu_export.package.results import FileResult, LayerResult, Limits, LogitResult, LossyResult
from polu_export.parity.exposed import Exposed, ExposedBackend, ExposedGraph
from polu_export.parity.fingerprints import Fingerprints, compare_fingerprints, take_fingerprints
from polu_export.parity.golden import MAIN, Goldens, make_golden
from polu_export.parity.layers import judge_layers, measure_layers
from polu_export.parity.logits import compare_logits
from polu_export.parity.reference import Reference, graph_reference
from polu_export.runtime.backends import CPU
from polu_export.runtime.backends.onnx import Level, Session
from polu_export.runtime.engine import Engine, open_engine
from polu_export.runtime.evaluate import run_dataset
from polu_export.util.arrays import INPUT, OUTPUT, Array, Floats, Runner
from polu_export.util.progress import progress

_REAL_IMAGES, _REAL_OUTPUTS = 512, 2**25
_EMULATED_INPUTS = 3
_LAYER_VALUES = 4 * 3 * 32 * 32


@dataclass(frozen=True)
class RealImages:
    dataset: Dataset
    logits: Floats
    limits: Limits


def make_real(reference: Engine, dataset: Dataset, contract: Contract) -> RealImages:
    dataset = dataset.sample(
        min(_REAL_IMAGES, 2 + _REAL_OUTPUTS // math.prod(contract.output_shape))
    )
    floats = msgspec.structs.replace(contract, dtype="float32")
    logits = run_dataset(reference, dataset, floats, "Running the reference")
    some = next(dataset.sample(32).batches(contract.for_pictures(), 32))
    return RealImages(dataset, logits, make_golden(reference, contract.to_floats(some)).limits)


@dataclass(frozen=True)
class Gate:
    reference: Reference
    contract: Contract
    real: RealImages | None = None
    # Of `model.onnx`: compared if there are any. At export, they are filled in.
    fingerprints: Fingerprints | None = None
    provider: str = CPU
    threads: int | None = None
    level: Level = "all"

    def verify(
        self,
        artifact: Artifact,
        content: bytes,
        goldens: Goldens,
        accuracy: LossyResult | None = None,
        recorded: FileResult | None = None,
    ) -> FileResult:
        """`recorded` is the file's result at export. Without it, this is the export."""
        start, defect = time.perf_counter(), None
        layers: tuple[LayerResult, ...] = ()
        with explained(f"{artifact.name} does not run"), progress(f"Checking {artifact.name}"):
            logits = list(self._on_golden(artifact, content, goldens))
            if self.real:
                logits.append(self._on_real_images(artifact, content, self.real, accuracy))
            if artifact.layers:
                layers, defect = self._by_layer(artifact, content, goldens[MAIN].inputs, recorded)
        digest, seconds = hashlib.sha256(content).hexdigest(), time.perf_counter() - start
        return FileResult(artifact.name, tuple(logits), layers, defect, digest, round(seconds, 3))

    def verify_emulated(self, run: Runner, goldens: Goldens) -> LogitResult:
        """An emulator is slow, so it is given few inputs, each held to the largest error."""
        golden, count = goldens[MAIN], _EMULATED_INPUTS
        limits = Limits(golden.limits.largest, golden.limits.largest)
        actual = run(self.contract.encode(golden.inputs[:count]))
        return compare_logits("emulated", actual, golden.logits[:count], limits, self.contract)

    def _on_golden(
        self, artifact: Artifact, content: bytes, goldens: Goldens
    ) -> Iterator[LogitResult]:
        """Each batch runs as it is given, as on a server."""
        with open_engine(artifact, content, self.threads, self.provider) as engine:
            if artifact.layers == "graph":
                backend = Session(content, self.threads, self.provider, self.level, once=True)
            else:
                backend = engine.backend(engine.threads)  # type: ignore[assignment]
            for label, golden in goldens.items():
                batches = _uneven(self.contract.encode(golden.inputs))
                actual = np.concatenate(
                    [backend.run({INPUT: x}, [OUTPUT])[OUTPUT] for x in batches]
                )
                yield compare_logits(label, actual, golden.logits, golden.limits, self.contract)

    def _on_real_images(
        self, artifact: Artifact, content: bytes, real: RealImages, accuracy: LossyResult | None
    ) -> LogitResult:
        with open_engine(artifact, content, self.threads, self.provider) as engine:
            actual = run_dataset(engine, real.dataset, self.contract, f"Checking {artifact.name}")
        if not artifact.lossy:
            return compare_logits("data", actual, real.logits, real.limits, self.contract)
        # As many changed answers as at export, plus the budget, plus what chance allows.
        accuracy = accuracy or LossyResult(0, 100, None, None, MAX_DROP)
        rate = min(1.0, (100 - accuracy.agreement + accuracy.max_drop) / 100)
        allowed = rate + (4 * math.sqrt(rate * len(actual)) + 1) / len(actual)
        result = compare_logits("data", actual, real.logits, None, self.contract)
        return msgspec.structs.replace(result, least_agreement=100 * (1 - allowed))

    def _by_layer(
        self, artifact: Artifact, content: bytes, inputs: Floats, recorded: FileResult | None
    ) -> tuple[tuple[LayerResult, ...], str | None]:
        with ExitStack() as stack:
            file: Exposed
            if artifact.layers == "graph":
                model, weights = stack.enter_context(weights_aside(content))
                options = {"threads": self.threads, "provider": self.provider, "level": self.level}
                file = ExposedGraph(model, weights=weights, **options)
            else:
                engine = stack.enter_context(open_engine(artifact, content, self.threads))
                file = ExposedBackend(engine.backend(engine.threads))
            defect = _lost_layers(artifact, file, recorded) or self._other_contract(file)
            if defect or not self.reference.layers:
                return (), defect
            own = inputs[: max(1, _LAYER_VALUES // inputs[0].size)]
            x = np.resize(own, (self.reference.batch or len(own), *own.shape[1:]))
            actual = file.read(encoded := self.contract.encode(x))
            errors = measure_layers(file, actual, encoded, x, self.reference.layers)
            if artifact is PLAIN and self.fingerprints is not None:
                if len(own) != len(x):
                    actual = file.read(self.contract.encode(own))
                # Keep only the shapes.
                actual = {n: np.broadcast_to(np.float32(0), v.shape) for n, v in actual.items()}
                without_bytes_input(model)
                found = take_fingerprints(graph_reference(model, None, weights), own, actual)
                if recorded is None:
                    self.fingerprints.update(found)
                for name, changed in compare_fingerprints(found, self.fingerprints).items():
                    errors[name] = np.maximum(errors[name], changed)
        allowances = {layer.name: layer.limit for layer in recorded.layers} if recorded else None
        return judge_layers(file, errors, allowances, artifact.weight_error), None

    def _other_contract(self, file: Exposed) -> str | None:
        if file.contract is None:
            return None
        return describe_differences(
            Contract.from_json(file.contract), self.contract, "the manifest"
        )


def describe_differences(one: Contract, other: Contract, other_name: str) -> str | None:
    found = (f"{name} {a}, where {other_name} has {b}" for name, a, b in one.differences(other))
    listed = "; ".join(found)
    return f"its contract has {listed}" if listed else None


def _lost_layers(artifact: Artifact, file: Exposed, recorded: FileResult | None) -> str | None:
    """A graph must hold each weighted layer, and any file each layer that it held at export."""
    needed = [x.name for x in file.layers if x.weighted and artifact.layers == "graph"]
    needed += [layer.name for layer in recorded.layers] if recorded else []
    lost = [name for name in dict.fromkeys([*needed, OUTPUT]) if name not in file.held]
    if lost:
        return f"the layer test cannot run: {len(lost)} layers are lost, first {lost[0]}"
    return None


def _uneven(inputs: Array) -> Iterator[Array]:
    """Batches of 1, 2, 3 and so on, which proves that the batch size is free."""
    start, size = 0, 1
    while start < len(inputs):
        yield inputs[start : start + size]
        start, size = start + size, size + 1
