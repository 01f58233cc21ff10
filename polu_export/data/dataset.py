"""What every data format is read into."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from polu_export.data.images import Picture, read_image
from polu_export.data.matching import AND, Naming, match_classes
from polu_export.data.splits import Split
from polu_export.data.transform import Pixels, Size, Transform
from polu_export.errors import PoluError, warn
from polu_export.util.machine import usable_cores
from polu_export.util.parallel import growing_chunks, in_order
from polu_export.util.progress import progress
from polu_export.util.text import some

T = TypeVar("T")
Rows = NDArray[np.int64]
Item = tuple[Picture, str]  # a picture that is not yet decoded, and its name in messages


class Ready(np.ndarray):
    """A picture of [3, height, width] that has been resized already."""


@dataclass(frozen=True)
class Dataset:
    """Images that are decoded only when asked for, so that memory does not grow with them."""

    rows: Rows  # ascending positions in the source
    fetch: Callable[[Rows], Iterator[Item]]
    labels: Rows | None = None  # one for each row: a place in `classes`
    classes: tuple[str, ...] = ()  # integer labels without names are named by their value
    naming: Naming = "list"
    split: Split | None = None  # None when the source is not divided
    notes: tuple[str, ...] = ()  # what else was found

    def __len__(self) -> int:
        return len(self.rows)

    def divide(self, count: int, by_class: bool = False) -> tuple["Dataset", "Dataset"]:
        """`count` images drawn at random, the same on every call, and the rest.

        With `by_class`, one image of each class comes first, and the others in proportion.
        """
        chosen = self._first(count, np.divide(*self._turns())) if by_class else self._lots() < count
        return self._where(chosen), self._where(~chosen)

    def hold_out(self, count: int) -> tuple["Dataset", "Dataset"]:
        """Likewise, from each class in proportion, but never a class's last image."""
        turns, sizes = self._turns()
        chosen = self._first(count, (turns + 0.5) / sizes) & (turns < sizes - 1)
        return self._where(chosen), self._where(~chosen)

    def sample(self, count: int | None, by_class: bool = False) -> "Dataset":
        return self if count is None else self.divide(count, by_class)[0]

    def _lots(self) -> Rows:
        # Not 0 or 42: data that was shuffled with the same seed would come out sorted again.
        return np.random.default_rng(0x706F6C75).permutation(len(self))

    def _turns(self) -> tuple[Rows, Rows]:
        """Each image's place in a random order of its class, and the size of that class."""
        labels = np.zeros(len(self), np.int64) if self.labels is None else self.labels
        sizes = np.bincount(labels)
        places = np.argsort(np.lexsort((self._lots(), labels)))
        return places - (sizes.cumsum() - sizes)[labels], sizes[labels]

    def _first(self, count: int, keys: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.argsort(np.lexsort((self._lots(), keys))) < count

    def _where(self, keep: NDArray[np.bool_]) -> "Dataset":
        labels = None if self.labels is None else self.labels[keep]
        return replace(self, rows=self.rows[keep], labels=labels)

    def joined(self, other: "Dataset") -> "Dataset":
        """Both, as data of no split. It has labels only if both have the same classes."""
        first = int(self.rows.max()) + 1

        def fetch(rows: Rows) -> Iterator[Item]:
            return chain(self.fetch(rows[rows < first]), other.fetch(rows[rows >= first] - first))

        both = Dataset(np.concatenate([self.rows, other.rows + first]), fetch)
        if self.labels is None or other.labels is None or self.classes != other.classes:
            return both
        labels = np.concatenate([self.labels, other.labels])
        return replace(both, labels=labels, classes=self.classes, naming=self.naming)

    def items(self) -> Iterator[Item]:
        return self.fetch(self.rows)

    def names(self, places: Sequence[int]) -> list[str]:
        """Of the images at these places, in that order."""
        order = sorted(set(places))
        found = dict(zip(order, (name for _, name in self.fetch(self.rows[order])), strict=True))
        return [found[place] for place in places]

    def batches(self, transform: Transform, batch: int | None = None) -> Iterator[Pixels]:
        """The images in order, decoded on every core."""
        threads = usable_cores()
        chunks = growing_chunks(self.items(), transform.chunk, threads)
        with ThreadPoolExecutor(threads) as pool:
            decoded = in_order(pool, lambda chunk: decode(chunk, transform), chunks, 2 * threads)
            images = (image for chunk in decoded for image in chunk)
            while taken := list(islice(images, batch or 8 * transform.chunk)):
                yield np.stack(taken)

    def readable(self) -> "Dataset":
        """Without the images that do not decode, each of which is named."""

        def fault(item: Item) -> PoluError | None:
            try:
                read_image(*item)
            except PoluError as error:
                return error
            return None

        threads, keep = usable_cores(), []
        with ThreadPoolExecutor(threads) as pool, progress("Trying images", len(self)) as advance:
            for error in in_order(pool, fault, self.items(), 4 * threads):
                keep.append(error is None)
                advance(1)
                if error:
                    warn(f"Left out a picture: {error}.")
        return self._where(np.array(keep, bool))

    def sizes(self, count: int) -> set[Size]:
        """Of a sample of the images."""
        return {_read(read_image, item).size[::-1] for item in self.sample(count).items()}

    def describe(self) -> str:
        lines = [f"{len(self)} images in " + (f"the {self.split} split" if self.split else "all")]
        sizes = sorted(self.sizes(4))
        lines[0] += f", of {sizes[0][0]}x{sizes[0][1]} pixels" + " and other sizes" * (
            len(sizes) > 1
        )
        if self.labels is not None:
            counts = np.bincount(self.labels, minlength=len(self.classes))
            listed = [
                f"{name.replace(AND, '+')} {n}"
                for name, n in zip(self.classes, counts, strict=True)
            ]
            lines.append(f"{len(counts)} classes: {some(listed, 20)}")
        return "; ".join([*lines, *self.notes])

    def labels_for(self, count: int, *namings: Sequence[str] | None) -> Rows:
        """The labels as a model of `count` classes numbers them. `namings` are its names."""
        if self.labels is None:
            raise PoluError("the data has no labels: sort the images into a folder per class")
        if several := next((name for name in self.classes if AND in name), None):
            raise PoluError(
                f"a picture has several labels or none ({several.replace(AND, ', ')}), which "
                "only a multi-label model can be evaluated on"
            )
        labels: Rows = np.array(self._places(self.classes, count, namings))[self.labels]
        return labels

    def label_sets_for(self, count: int, *namings: Sequence[str] | None) -> list[tuple[int, ...]]:
        """Likewise, where a picture may have any number of labels."""
        if self.labels is None or not any(AND in name for name in self.classes):
            return [(label,) for label in self.labels_for(count, *namings).tolist()]
        sets = [list(filter(None, name.split(AND))) for name in self.classes]
        names = number([name for own in sets for name in own])[1]
        places = dict(zip(names, self._places(names, count, namings), strict=True))
        found = [tuple(sorted(places[name] for name in own)) for own in sets]
        return [found[label] for label in self.labels.tolist()]

    def _places(
        self, classes: tuple[str, ...], count: int, namings: Sequence[Sequence[str] | None]
    ) -> list[int]:
        places = match_classes(classes, self.naming, count, [n for n in namings if n])
        used = (
            np.unique(self.labels).tolist()
            if self.labels is not None and classes is self.classes
            else range(len(classes))
        )
        if unknown := [classes[i] for i in used if places[i] < 0]:
            raise PoluError(
                f"the data has the class {unknown[0]!r}, which is not the name or number of "
                f"exactly one of the model's {count} classes"
            )
        return places


def _read(read: Callable[[Picture, str], T], item: Item) -> T:
    try:
        return read(*item)
    except PoluError as error:
        raise PoluError(f"{error} (--skip-unreadable leaves such pictures out)") from error


def decode(items: Sequence[Item], transform: Transform) -> Pixels:
    return np.stack(
        [i[0] if isinstance(i[0], Ready) else _read(transform.read, i) for i in items]
    ).view(np.ndarray)


def number(labels: Sequence[str]) -> tuple[Rows, tuple[str, ...]]:
    """Each label's place among the distinct ones, and those: by value if all are numbers."""
    # macOS stores the accents in a folder's name apart from their letters.
    labels = [unicodedata.normalize("NFC", label) for label in labels]
    names = sorted(set(labels))
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    places = {name: i for i, name in enumerate(names)}
    return np.array([places[label] for label in labels], np.int64), tuple(names)


class Part(NamedTuple):
    size: int
    open: Callable[[], Dataset]


Parts = dict[str, Part]  # by their names, or a source's one part under ""
