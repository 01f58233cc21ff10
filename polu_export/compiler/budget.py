"""The pictures that lossy files are made with and judged by, and the search for one that passes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np
import onnx_ir as ir

from polu_export.compiler.sensitivity import by_sensitivity
from polu_export.data.dataset import Dataset, Rows
from polu_export.data.open import DataSource
from polu_export.data.synthetic import for_layers, synthetic_inputs
from polu_export.errors import MismatchError, PoluError, warn
from polu_export.package.artifacts import Artifact
from polu_export.package.contract import Contract
from polu_export.package.results import LossyResult
from polu_export.runtime.engine import Engine, open_engine
from polu_export.runtime.evaluate import run_dataset, top_classes
from polu_export.runtime.loss import judge
from polu_export.util.arrays import Array, Floats

LEAST_PICTURES, MAX_CALIBRATION = 100, 256
_LEAST_JUDGED = LEAST_PICTURES // 2
_MAX_OUTPUTS = 2**27
_DIM, _MOST_GAIN = 0.8, 16  # A picture that spans less of the range is also shown spread over it.
_PICTURES = {"test": "held-out", "validation": "validation"}


def divide_data(source: DataSource) -> tuple[Dataset, Dataset]:
    """Pictures to calibrate on, and others to judge by: two splits, or disjoint parts of one."""
    train, test = source.open("train", or_other=True), source.open("test", or_other=True)
    source.report_copies(test.split)
    total = len(train) + len(test) * (train.split != test.split)
    if total < LEAST_PICTURES:
        raise PoluError(f"--int8 needs {LEAST_PICTURES} pictures, and {source} has {total}")
    if train.split != test.split and len(test) >= _LEAST_JUDGED:
        return train, test
    count = min(len(train) // 2, MAX_CALIBRATION)
    if train.split == test.split:
        return train.divide(count, by_class=True)
    # So few test pictures show too little, and training pictures show the noise as well.
    rest, more = train.divide(max(count, len(train) - LEAST_PICTURES), by_class=True)
    return rest, test.joined(more)


@dataclass
class Budget:
    candidates: Dataset  # for calibration
    judged: Dataset
    contract: Contract
    max_drop: float
    open_float: Callable[[], Engine]

    def __post_init__(self) -> None:
        self._most = 10_000 if math.prod(self.contract.shape) <= 3 * 64 * 64 else 2_000
        room = 8 + _MAX_OUTPUTS // math.prod(self.contract.output_shape)
        self.judged = self.judged.sample(min(self._most, room), by_class=True)

    @cached_property
    def calibration(self) -> Dataset:
        """Some of every class. Without labels, the float model's answers are the classes."""
        pool = self.candidates
        if pool.labels is None and self.contract.task != "features" and len(pool) > MAX_CALIBRATION:
            pool = pool.sample(self._most // 2)
            answers = top_classes(self._run(self.open_float(), pool, "Sorting"), self.contract, 1)
            pool = replace(pool, labels=answers[:, 0])
        return pool.sample(MAX_CALIBRATION, by_class=True)

    def batches(self) -> Iterator[Floats]:
        """The calibration images, few at a time, since every layer of a batch is held at once."""
        transform = self.contract.for_pictures()
        pixels = self.calibration.batches(transform, transform.chunk // 3 + 1)
        return map(self.contract.to_floats, pixels)

    def extremes(self) -> Iterator[Floats]:
        """What the ranges must hold too: brighter pictures, and those of the layer test."""
        yield for_layers(synthetic_inputs(self.contract.shape))
        for batch in self.batches():
            axes = tuple(range(1, batch.ndim))
            low, high = batch.min(axes, keepdims=True), batch.max(axes, keepdims=True)
            if (dim := (high - low < _DIM).ravel()).any():
                yield ((batch - low) / np.maximum(high - low, 1 / _MOST_GAIN))[dim]

    @cached_property
    def _expected(self) -> Floats:
        return self._run(self.open_float(), self.judged, "Running the float model")

    @cached_property
    def _labels(self) -> Rows | None:
        if self.judged.labels is None or self.contract.task not in ("classes", "binary"):
            return None
        try:
            return self.contract.labels_of(self.judged)
        except PoluError as error:
            warn(f"The labels are not used, since {error}.")
            return None

    def judge(self, engine: Engine) -> LossyResult:
        expected, actual = self._expected, self._run(engine, self.judged, "Judging accuracy")
        result = judge(actual, expected, self.contract, self.max_drop, self._labels)
        return msgspec.structs.replace(result, pictures=_PICTURES.get(self.judged.split or ""))

    def require(self, name: str, result: LossyResult) -> LossyResult:
        if result.fault:
            raise MismatchError(
                f"{name} {result.fault}, so nothing was written: {result.describe()}"
            )
        return result

    def search(
        self,
        artifact: Artifact,
        model: ir.Model,
        noise: Mapping[str, Array],
        coarse: Sequence[str],
        most: int,
        make: Callable[[Sequence[str]], bytes],
        kept: Literal["kept_in_float", "kept_in_16_bits"],
    ) -> tuple[bytes, LossyResult]:
        """The first file within the budget, and its result, whose field `kept` names spared layers.

        `make` builds a file that spares the given layers. The `coarse` ones always are, and then
        none, 1, 2, 4 and so on of those in `noise`, up to `most`. Calibration pictures rank them.
        """
        order, tried = [name for name in noise if name not in coarse], []
        most = min(most, len(order))
        for count in sorted({0, most, *(2**i for i in range(most.bit_length()))}):
            if count == 1:
                some = np.concatenate([*self.first(max(4, self.contract.for_pictures().chunk))])
                order = by_sensitivity(model, {name: noise[name] for name in order}, some)
            content = make(spared := (*coarse, *order[:count]))
            result = self.judge(open_engine(artifact, content))
            tried.append(msgspec.structs.replace(result, **{kept: spared}))
            if not result.fault:
                return content, tried[-1]
        return content, self.require(artifact.key, min(tried, key=lambda result: result.drop))

    def first(self, count: int) -> Iterator[Floats]:
        some = self.calibration.sample(count, by_class=True)
        return map(self.contract.to_floats, some.batches(self.contract.for_pictures()))

    def _run(self, engine: Engine, images: Dataset, label: str) -> Floats:
        with engine:
            outputs = run_dataset(engine, images, self.contract, label)
        self.contract.require_finite(outputs)
        return outputs
