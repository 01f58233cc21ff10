"""The gate that both `export` and `check` put files through."""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import msgspec
import numpy as np
import onnx
from msgspec.structs import astuple

from polu_export.data.synthetic import for_layers
from polu_export.errors import explained
from polu_export.graph.layers import Noise
from polu_export.graph.protos import weights_aside, without_bytes_input
from polu_export.package.artifacts import COARSE_SHARE, MAX_DROP, ONNX, PLAIN, Artifact
from polu_export.package.contract import Contract
from polu_export.package.results import FileResult, LayerResult, Limits, LogitResult, LossyResult
from polu_export.parity.exposed import Exposed, ExposedGraph, ExposedProgram
from polu_export.parity.fingerprints import Fingerprints, compare_fingerprints, take_fingerprints
from polu_export.parity.golden import MAIN, Golden, Goldens, within_share
from polu_export.parity.layers import judge_layers
from polu_export.parity.logits import compare_logits, within_rounding
from polu_export.parity.pictures import graph_defect, program_defect
from polu_export.parity.real import RealImages
from polu_export.parity.reference import Reference, graph_reference
from polu_export.parity.rounding import outputs_moved
from polu_export.runtime.backends import CPU, has_float32
from polu_export.runtime.backends.onnx import Level, PackagedSession
from polu_export.runtime.engine import open_engine
from polu_export.runtime.evaluate import run_dataset
from polu_export.runtime.loss import judge
from polu_export.runtime.tracing import Traceable
from polu_export.util.arrays import INPUT, OUTPUT, Array, Floats, Runner
from polu_export.util.progress import progress

_HUGE_LAYER = 2**25  # values
_ONE_SIZE = "the network can be exported at only one size, so drop --dynamic-size"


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
        noise: Noise | None = None,
    ) -> FileResult:
        """`recorded` is the file's result at export. Without it, this is the export."""
        start, defect = time.perf_counter(), None
        layers: tuple[LayerResult, ...] = ()
        with explained(f"{artifact.name} does not run"), progress(f"Checking {artifact.name}"):
            logits = list(self._on_golden(artifact, content, goldens))
            if self.real:
                logits.append(self._on_real_images(artifact, content, self.real, accuracy))
            if artifact.format.shows_layers and not self.reference.quantized:
                layers, defect = self._by_layer(
                    artifact, content, goldens[MAIN].inputs, recorded, noise
                )
            defect = defect or self._on_pictures(artifact, content)
        digest, seconds = hashlib.sha256(content).hexdigest(), time.perf_counter() - start
        return FileResult(artifact.name, tuple(logits), layers, defect, digest, round(seconds, 3))

    def verify_emulated(self, run: Runner, goldens: Goldens) -> LogitResult:
        """An emulator may take only the first few inputs, so each is held to the largest error."""
        golden = goldens[MAIN]
        limits = Limits(golden.limits.largest, golden.limits.largest)
        variants = run(self.contract.encode(golden.inputs))
        expected = np.concatenate([golden.logits[: len(outputs)] for outputs in variants])
        return compare_logits("emulated", np.concatenate(variants), expected, limits, self.contract)

    def _on_golden(
        self, artifact: Artifact, content: bytes, goldens: Goldens
    ) -> Iterator[LogitResult]:
        """Each batch runs as it is given, as on a server."""
        # A batch of huge layers would double the memory. That is worth it only if we have had to
        # free the source's batch size ourselves.
        growth = int(self.reference.largest_layer <= _HUGE_LAYER or bool(self.reference.batch))
        with open_engine(artifact, content, self.threads, self.provider) as engine:
            if artifact.format is ONNX:
                backend = PackagedSession(
                    content, self.threads, self.provider, self.level, once=True
                )
            else:
                backend = engine.backend(engine.threads)  # type: ignore[assignment]
            for label, golden in goldens.items():
                # A graph that runs at its own size may still hold that size as a constant.
                with explained(f"{artifact.name} does not run" if label == MAIN else _ONE_SIZE):
                    batches = _uneven(self.contract.encode(golden.inputs), growth)
                    actual = [backend.run({INPUT: x}, [OUTPUT])[OUTPUT] for x in batches]
                yield self.compare(label, np.concatenate(actual), golden.logits, golden)

    def compare(self, label: str, actual: Floats, expected: Floats, like: Golden) -> LogitResult:
        """Rounding inside the network is worked out only if the usual limits do not suffice."""
        if not has_float32(self.provider):
            pairs = map(astuple, (like.limits, within_share(like, COARSE_SHARE).limits))
            return compare_logits(label, actual, expected, Limits(*map(max, *pairs)), self.contract)
        result = compare_logits(label, actual, expected, like.limits, self.contract)
        if not (result.problem and self.reference.graph) or self.reference.quantized:
            return result
        moved = outputs_moved(self.reference.graph.load(), like.inputs, self.reference.batch)
        limits = within_rounding(like.limits, moved)
        return msgspec.structs.replace(result, limits=limits)

    def _on_real_images(
        self, artifact: Artifact, content: bytes, real: RealImages, accuracy: LossyResult | None
    ) -> LogitResult:
        with open_engine(artifact, content, self.threads, self.provider) as engine:
            actual = run_dataset(engine, real.dataset, self.contract, f"Checking {artifact.name}")
        return self.compare_real(actual, real, artifact.lossy, accuracy)

    def compare_real(
        self,
        actual: Floats,
        real: RealImages,
        lossy: bool = False,
        accuracy: LossyResult | None = None,
    ) -> LogitResult:
        if not lossy and has_float32(self.provider):
            return self.compare("data", actual, real.logits, real.some)
        result = compare_logits("data", actual, real.logits, None, self.contract)
        if accuracy and accuracy.loss is None:
            # It was exported by its count of changed answers: as many, the budget, and chance.
            rate = min(1.0, (100 - accuracy.agreement + accuracy.max_drop) / 100)
            allowed = rate + (4 * math.sqrt(rate * len(actual)) + 1) / len(actual)
            return msgspec.structs.replace(result, least_agreement=100 * (1 - allowed))
        if result.problem:
            return result
        budget = accuracy.max_drop if accuracy else MAX_DROP
        found = judge(actual, real.logits, self.contract, budget, benefit_of_doubt=True)
        return msgspec.structs.replace(result, fault=found.fault)

    def _by_layer(
        self,
        artifact: Artifact,
        content: bytes,
        inputs: Floats,
        recorded: FileResult | None,
        noise: Noise | None,
    ) -> tuple[tuple[LayerResult, ...], str | None]:
        with ExitStack() as stack:
            file: Exposed
            if artifact.format is ONNX:
                model, weights = stack.enter_context(weights_aside(content))
                # A layer's limit holds only in true float32.
                provider = self.provider if has_float32(self.provider) else CPU
                options = {"threads": self.threads, "provider": provider, "level": self.level}
                file = ExposedGraph(model, weights=weights, **options)
            else:
                engine = stack.enter_context(open_engine(artifact, content, self.threads))
                program = engine.backend(engine.threads)
                assert isinstance(program, Traceable)
                file = ExposedProgram(program)
            defect = _lost_layers(artifact, file, recorded) or self._other_contract(file)
            if defect or not self.reference.layers:
                return (), defect
            own = for_layers(inputs)
            x = np.resize(own, (self.reference.batch or len(own), *own.shape[1:]))
            allowances = {r.name: r.limit for r in recorded.layers} if recorded else noise or {}
            encoded = self._given(artifact, x)
            results, shapes = judge_layers(
                file, encoded, x, self.reference, allowances, artifact.weight_error
            )
            if artifact is PLAIN and self.fingerprints is not None:
                if len(own) != len(x):
                    values = file.read(self._given(artifact, own), file.held)
                    shapes = {name: value.shape for name, value in values.items()}
                without_bytes_input(model)
                found = take_fingerprints(graph_reference(model, None, weights), own, shapes)
                if recorded is None:
                    self.fingerprints.update(found)
                changed = compare_fingerprints(found, self.fingerprints)
                results = tuple(_or_worse(result, changed[result.name]) for result in results)
        return results, None

    def _given(self, artifact: Artifact, x: Floats) -> Array:
        encoded = self.contract.encode(x)
        return self.contract.framed(encoded) if artifact.format is ONNX else encoded

    def _on_pictures(self, artifact: Artifact, content: bytes) -> str | None:
        if artifact.format is ONNX and self.contract.resizes:
            options = {"threads": self.threads, "level": self.level}
            return graph_defect(onnx.load_from_string(content), self.contract, **options)
        if artifact.system:
            with open_engine(artifact, content, 1) as engine:
                program = engine.backend(1)
                assert isinstance(program, Traceable)
                return program_defect(program, self.contract)
        return None

    def _other_contract(self, file: Exposed) -> str | None:
        if file.contract is None:
            return None
        return describe_differences(
            Contract.from_json(file.contract), self.contract, "the manifest"
        )


def _or_worse(result: LayerResult, errors: Array) -> LayerResult:
    if errors.max() <= result.error:
        return result
    return msgspec.structs.replace(result, error=float(errors.max()), channel=int(errors.argmax()))


def describe_differences(one: Contract, other: Contract, other_name: str) -> str | None:
    found = (f"{name} {a}, where {other_name} has {b}" for name, a, b in one.differences(other))
    listed = "; ".join(found)
    return f"its contract has {listed}" if listed else None


def _lost_layers(artifact: Artifact, file: Exposed, recorded: FileResult | None) -> str | None:
    """A graph must hold each weighted layer, and any file each layer that it held at export.

    A program may fuse layers, but must show one value for every two weighted layers.
    """
    weighted = [x.name for x in file.layers if x.weighted]
    needed = weighted * (artifact.format is ONNX) + [
        x.name for x in (recorded.layers if recorded else ())
    ]
    if lost := [name for name in dict.fromkeys([*needed, OUTPUT]) if name not in file.held]:
        return f"the layer test cannot run: {len(lost)} layers are lost, first {lost[0]}"
    if 2 * len(file.held) < len(weighted):
        return f"it shows only {len(file.held)} values for {len(weighted)} weighted layers"
    return None


def _uneven(inputs: Array, growth: int) -> Iterator[Array]:
    """Batches of 1, 2, 3 and so on, which proves that the batch size is free."""
    start, size = 0, 1
    while start < len(inputs):
        yield inputs[start : start + size]
        start, size = start + size, size + growth
