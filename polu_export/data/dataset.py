"""What every data format is read into."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from polu_export.data.images import Pixels, Size, batch_size
from polu_export.errors import PoluError

Split = Literal["train", "test"]
Rows = NDArray[np.int64]

# Names of splits in folder and file names. A test split is preferred to a validation split.
SPLIT_NAMES: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}


class NoSuchSplitError(PoluError):
    """The data is divided into splits, and this is not one of them."""


@dataclass(frozen=True)
class Dataset:
    """Images that are decoded only when asked for, so that memory does not grow with them."""

    rows: Rows  # ascending positions in the source
    read: Callable[[Rows, Size | None], Iterator[Pixels]]
    labels: Rows | None = None  # one for each row
    classes: tuple[str, ...] | None = None
    split: Split | None = None  # None when the source is not divided

    def __len__(self) -> int:
        return len(self.rows)

    def divide(self, count: int) -> tuple["Dataset", "Dataset"]:
        """`count` images drawn at random, the same on every call, and the rest."""
        # Not 0 or 42: data that was shuffled with the same seed would come out sorted again.
        chosen = np.random.default_rng(0x706F6C75).permutation(len(self)) < count
        return self._where(chosen), self._where(~chosen)

    def sample(self, count: int | None) -> "Dataset":
        return self if count is None else self.divide(count)[0]

    def _where(self, keep: NDArray[np.bool_]) -> "Dataset":
        labels = None if self.labels is None else self.labels[keep]
        return replace(self, rows=self.rows[keep], labels=labels)

    def batches(self, size: Size, batch: int | None = None) -> Iterator[Pixels]:
        """The images in order."""
        batch = batch or batch_size(size)
        images = self.read(self.rows, size)
        while chunk := list(islice(images, batch)):
            yield np.stack(chunk)

    def labels_for(self, classes: Sequence[str] | None, count: int) -> Rows:
        """The labels as a model numbers them: by name where both sides have names."""
        if self.labels is None:
            raise PoluError("the data has no labels: sort the images into a folder per class")
        if classes is None or self.classes is None:
            found = len(self.classes) if self.classes else int(self.labels.max()) + 1
            if found > count or (self.classes and found != count):
                raise PoluError(f"the data has {found} classes but the model has {count}")
            return self.labels
        index = {name.casefold(): i for i, name in enumerate(classes)}
        index |= {name: i for i, name in enumerate(classes)}
        numbers = np.array(
            [index.get(name, index.get(name.casefold(), -1)) for name in self.classes]
        )
        labels: Rows = numbers[self.labels]
        if (labels < 0).any():
            unknown = self.classes[self.labels[labels.argmin()]]
            raise PoluError(f"the data has the class {unknown!r}, which the model does not know")
        return labels
