"""Serving a package from Python."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from polu_export.data.images import Picture
from polu_export.data.transform import Pixels, to_unit_range
from polu_export.errors import PoluError
from polu_export.package.read import open_artifact
from polu_export.runtime.engine import open_engine
from polu_export.runtime.evaluate import top_classes
from polu_export.runtime.options import RunOptions
from polu_export.util.arrays import Array, Floats, Runner
from polu_export.util.options import refuse_rest, take


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    probability: float


Result = list[Prediction] | PoluError


class Predictor:
    """One model of a package. It is safe to call from many threads, to fork and to pickle.

    Args:
        package: The package's folder, or a model file in it.
        file: The key or name of a model file; by default `fast`.
        options: `threads` and `provider`, as on the command line.
    """

    def __init__(
        self, package: str | os.PathLike[str], file: str | None = None, **options: Any
    ) -> None:
        self._options = dict(options)
        run = take(RunOptions, options)
        refuse_rest(options)
        opened, artifact = open_artifact(package, file)
        self.file, self.contract = artifact.name, opened.manifest.contract
        self.classes = self.contract.names
        self._path = opened.folder.absolute() / artifact.name
        self._sha256 = opened.manifest.files[artifact.name].sha256
        self._any_size = self.contract.dynamic_size and artifact.format.any_size
        self._engine = open_engine(artifact, opened.read(artifact.name), run.threads, run.provider)
        self._engine.backend(self._engine.threads)  # A file that cannot run is refused now.
        # The slack is for resizing filters, which overshoot.
        self._range = (-0.5, 1.5) if self.contract.unit_range else (-3e38, 3e38)

    def logits(self, batch: Array) -> Floats:
        """The network's own output for a batch in the form that `contract.describe()` gives.

        A package that takes floats in 0 to 1 also takes uint8 of the same shape.
        """
        contract, batch = self.contract, np.asarray(batch)
        if contract.resizes:
            batch = self._resized(batch)
        if batch.shape[1:] != contract.file_shape and not self._is_other_size(batch):
            raise PoluError(f"expected {contract.describe()}, not {list(batch.shape)}")
        if batch.dtype != contract.dtype:
            batch = self._as_floats(batch)
        if not len(batch):
            return np.empty((0, *contract.output_shape), np.float32)
        if contract.dtype == "float32":
            low, high = batch.min(), batch.max()
            if not (self._range[0] <= low and high <= self._range[1]):
                raise PoluError(f"expected {contract.describe()}, not values from {low} to {high}")
        return self._engine(batch)

    def _resized(self, batch: Array) -> Array:
        """As `predict` does it, so that every kind of file is given the same."""
        contract, transform = self.contract, self.contract.for_pictures()
        if batch.dtype != np.uint8 or batch.shape[3:] != (3,) or 0 in batch.shape[1:]:
            raise PoluError(
                f"expected {contract.describe()}, not {batch.dtype} {list(batch.shape)}"
            )
        crops = np.array([transform.read(picture) for picture in batch], np.uint8)
        return contract.from_pixels(crops.reshape(len(batch), 3, *transform.crop))

    def _is_other_size(self, batch: Array) -> bool:
        channels = batch.shape[-1:] if self.contract.dtype == "uint8" else batch.shape[1:2]
        return self._any_size and batch.ndim == 4 and channels == self.contract.shape[:1]

    def _as_floats(self, batch: Array) -> Floats:
        if self.contract.dtype == "float32" and batch.dtype.kind == "f":
            return batch.astype(np.float32)
        if batch.dtype != np.uint8 or not (self.contract.unit_range or self.contract.assumed_range):
            raise PoluError(f"expected {self.contract.describe()}, not {batch.dtype}")
        return to_unit_range(batch)

    def predict(self, picture: Picture, top: int = 1) -> list[Prediction]:
        """The likeliest classes of one picture.

        It may be a path, encoded bytes, a binary file, a Pillow image or a uint8 array of
        `[height, width, 3]`.
        """
        self._require_pictures(top)
        (result,) = self._classify([picture], self._engine, top)
        if isinstance(result, PoluError):
            raise result
        return result

    def predict_many(self, pictures: Iterable[Picture], top: int = 1) -> Iterator[Result]:
        """For each picture in turn, its likeliest classes or the reason that it has none."""
        self._require_pictures(top)
        chunks = self._engine.stream(
            lambda chunk, run: self._classify(chunk, run, top),
            pictures,
            self.contract.for_pictures().chunk,
        )
        return (result for chunk in chunks for result in chunk)

    def embed(self, picture: Picture) -> Floats:
        """The network's own output for one picture: features, a map or numbers."""
        (result,) = self._outputs([picture], self._engine)
        if isinstance(result, PoluError):
            raise result
        return result

    def embed_many(self, pictures: Iterable[Picture]) -> Iterator[Floats | PoluError]:
        """For each picture in turn, its output or the reason that it has none."""
        chunks = self._engine.stream(self._outputs, pictures, self.contract.for_pictures().chunk)
        return (result for chunk in chunks for result in chunk)

    def _require_pictures(self, top: int) -> None:
        self.contract.for_pictures()
        self.contract.require_classes()
        if top < 1:
            raise PoluError(f"top must be at least 1, not {top}")

    def _classify(self, pictures: list[Picture], run: Runner, top: int) -> list[Result]:
        found = self._outputs(pictures, run)
        answers: Iterator[list[Prediction]] = iter(())
        if rows := [row for row in found if not isinstance(row, PoluError)]:
            best = top_classes(outputs := np.stack(rows), self.contract, top)
            chances = np.take_along_axis(self.contract.probabilities(outputs), best, axis=1)
            answers = (
                [Prediction(i, self.classes[i], p) for i, p in zip(indices, odds, strict=True)]
                for indices, odds in zip(best.tolist(), chances.tolist(), strict=True)
            )
        return [row if isinstance(row, PoluError) else next(answers) for row in found]

    def _outputs(self, pictures: list[Picture], run: Runner) -> list[Floats | PoluError]:
        contract, transform = self.contract, self.contract.for_pictures()
        results: dict[int, Floats | PoluError] = {}
        read: dict[int, Pixels] = {}
        for i, picture in enumerate(pictures):
            try:
                read[i] = transform.read(picture)
            except PoluError as error:
                results[i] = error
        if read:
            outputs = run(contract.from_pixels(np.stack(list(read.values()))))
            results.update(zip(read, outputs, strict=True))
            if not np.isfinite(outputs).all():
                for i, row in zip(read, outputs, strict=True):
                    named = isinstance(pictures[i], str | os.PathLike)
                    try:
                        contract.require_finite(row, str(pictures[i]) if named else "the picture")
                    except PoluError as error:
                        results[i] = error
        return [results[i] for i in range(len(pictures))]

    def close(self) -> None:
        """End its threads and free the model."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Path, str, dict[str, Any]]:
        return self._path, self._sha256, self._options

    def __setstate__(self, state: tuple[Path, str, dict[str, Any]]) -> None:
        path, sha256, options = state
        Predictor.__init__(self, path.parent, path.name, **options)
        if self._sha256 != sha256:
            raise PoluError(f"{path} has been replaced since this Predictor was made")
