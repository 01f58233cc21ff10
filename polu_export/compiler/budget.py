"""The accuracy that a lossy file may lose, and the search for a form that keeps within it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np

from polu_export.data.dataset import Dataset
from polu_export.data.open import DataSource
from polu_export.errors import MismatchError, PoluError
from polu_export.package.artifacts import Artifact
from polu_export.package.contract import Contract
from polu_export.package.results import LossyResult
from polu_export.runtime.engine import Engine, open_engine
from polu_export.runtime.evaluate import run_dataset, top_classes
from polu_export.util.arrays import Floats

MIN_CALIBRATION, MAX_CALIBRATION = 100, 256
MIN_HELD_OUT, MAX_HELD_OUT = 400, 10_000  # At 400, the default budget is two images.
_SENSITIVITY_IMAGES = 32
_MAX_OUTPUTS = 2**27


def divide_data(source: DataSource | None) -> tuple[Dataset, Dataset]:
    """Calibrate on the training split and judge on the test split, or on disjoint parts of one."""
    if source is None:
        raise PoluError("--int8 needs real images to calibrate on and be judged by: pass --data")
    train = source.open("train", or_other=True)
    test = source.open("test", or_other=True)
    source.report_copies(test.split)
    if train.split == test.split:
        train, test = test.divide(int(np.clip(len(test) // 5, MIN_CALIBRATION, MAX_CALIBRATION)))
    if len(train) < MIN_CALIBRATION or len(test) < MIN_HELD_OUT:
        raise PoluError(
            f"too few images for --int8: it needs {MIN_CALIBRATION} to calibrate on and "
            f"{MIN_HELD_OUT} more to be judged by, and {source} gives {len(train)} and {len(test)}"
        )
    return train.sample(MAX_CALIBRATION), test


@dataclass
class Budget:
    calibration: Dataset
    held_out: Dataset
    contract: Contract
    max_drop: float
    open_float: Callable[[], Engine]

    def __post_init__(self) -> None:
        most = min(MAX_HELD_OUT, 8 + _MAX_OUTPUTS // int(np.prod(self.contract.output_shape)))
        self.held_out = self.held_out.sample(most)
        by_label = self.held_out.labels is not None and self.contract.task in ("classes", "binary")
        self._labels = self.contract.labels_of(self.held_out) if by_label else None

    def batches(self) -> Iterator[Floats]:
        """The calibration images, few at a time, since every layer of a batch is held at once."""
        transform = self.contract.for_pictures()
        return map(
            self.contract.to_floats, self.calibration.batches(transform, transform.chunk // 3 + 1)
        )

    @cached_property
    def _expected(self) -> Floats:
        return self._run(self.open_float(), self.held_out, "Running the float model")

    def judge(self, engine: Engine) -> LossyResult:
        expected, actual = self._expected, self._run(engine, self.held_out, "Judging accuracy")
        agreement = 100 * float(np.mean(self.contract.same_answers(actual, expected)))
        return LossyResult(
            len(actual), agreement, self._top1(expected), self._top1(actual), self.max_drop
        )

    def require(self, name: str, result: LossyResult) -> LossyResult:
        if result.drop > self.max_drop:
            raise MismatchError(
                f"{name} loses {result.drop:.2f} points at best, past --max-drop "
                f"{self.max_drop:g}, so nothing was written: {result.describe()}"
            )
        return result

    def search(
        self,
        artifact: Artifact,
        layers: Sequence[str],
        most: int,
        make: Callable[[Sequence[str]], bytes],
        kept: Literal["kept_in_float", "kept_in_16_bits"],
    ) -> tuple[bytes, LossyResult]:
        """The first file within the budget, and its result, whose field `kept` names spared layers.

        `make` builds a file with the given layers narrowed. First none is spared, then the 1, 2, 4
        and so on that are most sensitive, up to `most`.
        """
        order, tried = list(layers), []
        for spared in sorted({0, most, *(2**i for i in range(most.bit_length()))}):
            if spared == 1:
                order = self._by_sensitivity(order, lambda some: open_engine(artifact, make(some)))
            content = make(order[spared:])
            result = self.judge(open_engine(artifact, content))
            tried.append(msgspec.structs.replace(result, **{kept: tuple(order[:spared])}))
            if result.drop <= self.max_drop:
                break
        return content, self.require(artifact.key, min(tried, key=lambda result: result.drop))

    def _by_sensitivity(
        self, layers: list[str], load: Callable[[Sequence[str]], Engine]
    ) -> list[str]:
        """First the layer that moves the outputs most when it alone is narrowed."""
        images = self.calibration.sample(_SENSITIVITY_IMAGES)
        expected = self._run(load([]), images, "Ranking layers")
        moved = {
            name: np.square(self._run(load([name]), images, "Ranking layers") - expected).mean()
            for name in layers
        }
        return sorted(layers, key=lambda name: -moved[name])

    def _run(self, engine: Engine, images: Dataset, label: str) -> Floats:
        with engine:
            outputs = run_dataset(engine, images, self.contract, label)
        self.contract.require_finite(outputs)
        return outputs

    def _top1(self, outputs: Floats) -> float | None:
        if self._labels is None:
            return None
        return 100 * float(np.mean(top_classes(outputs, self.contract, 1)[:, 0] == self._labels))
