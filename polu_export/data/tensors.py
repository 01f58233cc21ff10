"""Pictures that a program holds in memory: arrays, tensors or a `DataLoader`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polu_export.data.dataset import Dataset, Item, Ready, Rows
from polu_export.data.open import DataSource, Purpose
from polu_export.data.splits import Split
from polu_export.data.transform import Pixels
from polu_export.errors import PoluError, explained, warn
from polu_export.util.arrays import Array

_MAX_PICTURES, _MAX_BYTES = 10_256, 2**30


@dataclass
class InMemory(DataSource):
    dataset: Dataset = field(kw_only=True)

    def open(self, purpose: Purpose, or_other: bool = False) -> Dataset:
        return self.dataset

    def report_copies(self, *splits: Split | None) -> None:
        """It has no splits."""


def read_tensors(
    data: Any,
    shape: tuple[int, ...],
    to_pixels: Callable[[Array], Pixels],
    classes: tuple[str, ...],
) -> InMemory:
    """A batch, a pair of a batch and its labels, or many of either.

    A batch of the network's `shape` is its input, which `to_pixels` makes bytes of. Any other
    must be uint8 pictures with channels last.
    """
    pictures: list[Array] = []
    labels: list[int] = []
    size = 0
    with explained("cannot read the data"):
        for batch, own in _batches(data):
            if batch.shape[1:] == shape:
                pixels = batch if batch.dtype == np.uint8 else to_pixels(batch)
                pixels = pixels.reshape(len(batch), -1, *shape[-2:])
                pictures += [np.broadcast_to(p, (3, *shape[-2:])).view(Ready) for p in pixels]
            elif batch.dtype == np.uint8 and batch.shape[3:] in ((), (1,), (3,)) and batch.ndim > 2:
                pictures += list(batch)
            else:
                raise ValueError(
                    f"a batch must be [n, {', '.join(map(str, shape))}] or uint8 [n, height, "
                    f"width, 3], not {batch.dtype} {list(batch.shape)}"
                )
            if own is not None and own.shape == batch.shape[:1] and own.dtype.kind in "iub":
                labels += own.astype(int).tolist()
            if len(pictures) >= _MAX_PICTURES or (size := size + batch.size) > _MAX_BYTES:
                warn(
                    f"Only the first {len(pictures)} pictures are used, so they should be shuffled."
                )
                break
    if not pictures:
        raise PoluError("the data holds no images")

    def fetch(rows: Rows) -> Iterator[Item]:
        return ((pictures[row], f"picture {row}") for row in rows)

    known = len(labels) == len(pictures) and 0 <= min(labels) <= max(labels) < len(classes)
    if labels and classes and not known:
        warn(f"The labels are not used, since they are not all indices of {len(classes)} classes.")
    named = (np.array(labels), classes) if known else (None, ())
    return InMemory("the data", dataset=Dataset(np.arange(len(pictures)), fetch, *named))


def _batches(data: Any) -> Iterator[tuple[Array, Array | None]]:
    whole = hasattr(data, "shape") or (
        isinstance(data, tuple) and len(data) == 2 and _is_pair(data)
    )
    parts: Iterable[Any] = [data] if whole else data
    for part in parts:
        batch, labels = (part, None) if hasattr(part, "shape") else [*part, None][:2]
        yield _array(batch), None if labels is None else _array(labels)


def _is_pair(data: tuple[Any, ...]) -> bool:
    return hasattr(data[0], "shape") and _array(data[1]).ndim <= 2


def _array(values: Any) -> Array:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
