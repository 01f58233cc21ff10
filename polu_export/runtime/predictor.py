"""Serving a package from Python."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import Image

from polu_export.data.images import Picture, Pixels, batch_size, read_image, to_input
from polu_export.errors import PoluError, explained
from polu_export.package.read import open_package_or_file
from polu_export.runtime.files import open_runner
from polu_export.runtime.session import CPU, usable_cores
from polu_export.util.arrays import Array, Floats


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    probability: float


class Predictor:
    """One model of a package. It is safe to call from many threads.

    Args:
        package: The package's folder, or a model file in it.
        file: `fast` (the default), `onnx`, `int8`, `torchscript` or `pt2`.
        threads: Cores to use; by default all that this process may.
        provider: An onnxruntime execution provider.
    """

    def __init__(
        self,
        package: str | os.PathLike[str],
        file: str | None = None,
        *,
        threads: int | None = None,
        provider: str = CPU,
    ) -> None:
        opened, self.file = open_package_or_file(package, file)
        self.contract = opened.manifest.contract
        self.classes = self.contract.classes or tuple(map(str, range(self.contract.class_count)))
        self._run = open_runner(opened.path(self.file), threads, provider)
        self._threads = threads or usable_cores()
        # The slack is for resizing filters, which overshoot.
        self._range = (-0.5, 1.5) if self.contract.unit_range else (-3e38, 3e38)

    def logits(self, batch: Array) -> Floats:
        """Logits for `[batch, channels, height, width]`: floats in 0 to 1, or uint8."""
        batch = np.asarray(batch)
        if batch.shape[1:] != self.contract.shape:
            raise PoluError(f"expected {self.contract.describe()}, not {list(batch.shape)}")
        if batch.dtype != np.float32:
            if batch.dtype != np.uint8 and batch.dtype.kind != "f":
                raise PoluError(f"expected floats or uint8, not {batch.dtype}")
            batch = to_input(batch) if batch.dtype == np.uint8 else batch.astype(np.float32)
        if not len(batch):
            return np.empty((0, self.contract.class_count), np.float32)
        low, high = batch.min(), batch.max()
        if not (self._range[0] <= low and high <= self._range[1]):
            raise PoluError(f"expected {self.contract.describe()}, not values from {low} to {high}")
        return self._run(batch)

    def predict(self, picture: Picture | Array, top: int = 1) -> list[Prediction]:
        """The likeliest classes of a file, a Pillow image or a `[height, width, 3]` uint8 array."""
        result = next(self.predict_many([picture], top))
        if isinstance(result, PoluError):
            raise result
        return result

    def predict_many(
        self, pictures: Iterable[Picture | Array], top: int = 1
    ) -> Iterator[list[Prediction] | PoluError]:
        """For each picture in turn, its likeliest classes or the reason that it cannot be read."""
        if top < 1:
            raise PoluError(f"top must be at least 1, not {top}")
        remaining, size = iter(pictures), batch_size(self.contract.image_size)
        with ThreadPoolExecutor(self._threads) as pool:
            while chunk := list(islice(remaining, size)):
                read = list((map if len(chunk) == 1 else pool.map)(self._read, chunk))
                good = [pixels for pixels in read if not isinstance(pixels, PoluError)]
                rows = iter(self._run(self.contract.from_pixels(np.stack(good))) if good else ())
                for item in read:
                    yield item if isinstance(item, PoluError) else self._rank(next(rows), top)

    def _read(self, picture: Picture | Array) -> Pixels | PoluError:
        try:
            if isinstance(picture, np.ndarray):
                with explained("an array must be [height, width, 3] uint8; logits() takes batches"):
                    return read_image(Image.fromarray(picture), self.contract.image_size)
            return read_image(picture, self.contract.image_size)
        except PoluError as error:
            return error

    def _rank(self, logits: Floats, top: int) -> list[Prediction]:
        odds = np.exp(logits - logits.max())
        odds /= odds.sum()
        best = np.argsort(-logits, kind="stable")[:top].tolist()
        return [Prediction(i, self.classes[i], float(odds[i])) for i in best]
