"""The gate that both `export` and `check` put saved files through."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from polu_export.data.open import Dataset
from polu_export.errors import explained
from polu_export.package.manifest import INT8, Contract, Int8Result
from polu_export.package.results import FileResult, LayerResult, Limits, LogitResult
from polu_export.parity.golden import Golden, make_golden
from polu_export.parity.layers import LayerReference, compare_layers, read_layers
from polu_export.parity.logits import compare_logits
from polu_export.runtime.evaluate import run_dataset
from polu_export.runtime.files import open_runner
from polu_export.runtime.session import CPU, Level, bare_runner
from polu_export.util.arrays import Floats, Runner
from polu_export.util.progress import progress

REAL_IMAGES = 512
_LAYER_VALUES = 4 * 3 * 32 * 32


@dataclass(frozen=True)
class Reference:
    name: str
    run: Runner
    layers: LayerReference


@dataclass(frozen=True)
class RealImages:
    dataset: Dataset
    contract: Contract
    logits: Floats
    limits: Limits


def make_real(reference: Runner, dataset: Dataset, contract: Contract) -> RealImages:
    logits = run_dataset(reference, dataset, contract, "Running the reference")
    some = np.concatenate(list(contract.batches(dataset.sample(32))))
    return RealImages(dataset, contract, logits, make_golden(reference, some).limits)


@dataclass(frozen=True)
class Gate:
    reference: Reference
    real: RealImages | None = None
    int8: Int8Result | None = None
    # For each lossy int8 layer. None at export, where accuracy on real images is the judge.
    allowances: Mapping[str, float] | None = field(default_factory=dict)
    provider: str = CPU
    threads: int | None = None
    level: Level = "all"

    def verify(self, path: Path, golden: Golden) -> FileResult:
        with explained(f"{path.name} does not run"), progress(f"Checking {path.name}"):
            runner = self._bare_runner(path)
            actual = np.concatenate([runner(batch) for batch in _uneven(golden.inputs)])
            logits = [compare_logits("golden", actual, golden.logits, golden.limits)]
            layers = self._layers(path, golden.inputs) if path.suffix == ".onnx" else ()
        if self.real:
            logits.append(self._on_real_images(path, self.real))
        return FileResult(path.name, tuple(logits), layers)

    def _bare_runner(self, path: Path) -> Runner:
        """Runs each batch as it is given, as a server would."""
        if path.suffix != ".onnx":
            return open_runner(path, self.threads, self.provider)
        return bare_runner(path.read_bytes(), self.threads, self.provider, self.level)

    def _layers(self, path: Path, inputs: Floats) -> tuple[LayerResult, ...]:
        x = inputs[: max(2, _LAYER_VALUES // inputs[0].size)]
        layers, actual = read_layers(
            path.read_bytes(), x, threads=self.threads, provider=self.provider, level=self.level
        )
        return compare_layers(layers, actual, self.reference.layers(x, actual), self.allowances)

    def _on_real_images(self, path: Path, real: RealImages) -> LogitResult:
        runner = open_runner(path, self.threads, self.provider)
        actual = run_dataset(runner, real.dataset, real.contract, f"Checking {path.name}")
        if path.name != INT8 or self.int8 is None:
            return compare_logits("data", actual, real.logits, real.limits)
        # As many changed answers as at export, plus the budget, plus what chance allows.
        rate = min(1.0, (100 - self.int8.agreement + self.int8.max_drop) / 100)
        allowed = rate + (4 * math.sqrt(rate * len(actual)) + 1) / len(actual)
        result = compare_logits("data", actual, real.logits, None)
        return msgspec.structs.replace(result, least_agreement=100 * (1 - allowed))


def _uneven(inputs: Floats) -> Iterator[Floats]:
    """Batches of 1, 2, 3 and so on, which proves that the batch size is free."""
    start, size = 0, 1
    while start < len(inputs):
        yield inputs[start : start + size]
        start, size = start + size, size + 1
