"""Finding out what kind of data a path holds, and choosing a split of it."""

import os
import tarfile
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from polu_export.data.cifar import find_batches, read_cifar
from polu_export.data.dataset import Dataset, Parts
from polu_export.data.download import ARCHIVES, fetch
from polu_export.data.files import read_files
from polu_export.data.options import DataOptions
from polu_export.data.overlap import report_copies
from polu_export.data.splits import NoSuchSplitError, Split, is_plain_split, split_of
from polu_export.data.table import SUFFIXES
from polu_export.data.tree import Tree, open_folder, open_zip
from polu_export.errors import PoluError, explained, warn
from polu_export.util.options import given, spelled, take

Data = str | os.PathLike[str]
Purpose = Literal["train", "test"]
_SPLITS: dict[Purpose, tuple[Split, ...]] = {"train": ("train",), "test": ("test", "validation")}


def locate(source: Data) -> str:
    """A spelling of `source` that means the same from any working directory."""
    path = Path(source)
    return str(path.resolve()) if path.exists() else str(source)


@dataclass
class DataSource:
    """The value of `--data`, with the flags that say how to read it. It is listed only once."""

    path: Data
    options: DataOptions = field(default_factory=DataOptions)
    _opened: dict[str, Dataset] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(self.path)

    def open(self, purpose: Purpose, or_other: bool = False) -> Dataset:
        """The split for this purpose, or all of the data if it is not divided into splits."""
        dataset = self._choose(purpose)
        if dataset is None and or_other:
            dataset = self._choose("train" if purpose == "test" else "test")
        if dataset is None:
            raise NoSuchSplitError(
                f"{self} has no {purpose} split, only {', '.join(filter(None, self._parts))}: pass "
                "the part that you mean"
            )
        if not len(dataset):
            raise PoluError(f"{self} holds no images")
        return dataset

    def split(self, split: Split) -> Dataset | None:
        name = self._name_of(split)
        return None if name is None else self._part(name)

    def report_copies(self, *splits: Split | None) -> None:
        """Of training pictures in these splits, none of which is decoded."""
        for split in (split for split in splits if split and split != "train"):
            with suppress(PoluError):
                own, train = self._name_of(split), self._name_of("train")
                if own and train:
                    held_out = replace(self._parts[own].open(), split=split)
                    report_copies(held_out, self._parts[train].open())

    def _choose(self, purpose: Purpose) -> Dataset | None:
        if list(self._parts) == [""]:
            return self._part("")
        unlabelled = None
        for split in _SPLITS[purpose]:
            if (found := self.split(split)) is not None:
                if len(found.classes) > 1 or (found.classes and len(self._parts) == 1):
                    return found
                unlabelled = unlabelled or found
        return unlabelled

    def _name_of(self, split: Split) -> str | None:
        names = [name for name in self._parts if split_of(name) == split]
        names = [name for name in names if is_plain_split(name)] or names
        if len(names) > 1:
            raise PoluError(
                f"both {' and '.join(names)} in {self} may be the {split} split: pass one"
            )
        return names[0] if names else None

    def _part(self, name: str) -> Dataset:
        if name not in self._opened:
            with explained(f"cannot read {self}"):
                found = self._parts[name].open()
            if name:
                listed = ", ".join(f"{n} {part.size}" for n, part in self._parts.items() if n)
                found = replace(
                    found, split=split_of(name), notes=(f"splits: {listed}", *found.notes)
                )
            self._opened[name] = found.readable() if self.options.skip_unreadable else found
        return self._opened[name]

    @cached_property
    def _parts(self) -> Parts:
        path = Path(self.path)
        if not path.exists():
            if str(self) not in ARCHIVES:
                raise PoluError(f"no data at {self}: pass a path, 'cifar10' or 'cifar100'")
            path = fetch(str(self))
        with explained(f"cannot read {path}"):
            parts = _read(path, self.options)
        plain = {split_of(name) for name in parts if is_plain_split(name)}
        for name, part in parts.items() if any(parts) else ():
            if not is_plain_split(name) and split_of(name) in (None, *plain):
                where = f"of {name}, which is not used" if name else "that are in no split"
                warn(f"Left out {part.size} pictures {where}.")
        return parts


def take_data(data: Data | None, keywords: dict[str, Any]) -> DataSource | None:
    """Takes the flags that say how to read `data` out of `keywords`."""
    options = take(DataOptions, keywords)
    if data is None and (unused := given(options)):
        raise PoluError(f"{spelled(min(unused))} applies only with --data")
    if not isinstance(data, str | os.PathLike | None):
        raise PoluError(f"data must be a path, not a {type(data).__name__}")
    return None if data is None else DataSource(data, options)


def open_dataset(source: Data, purpose: Purpose) -> Dataset:
    return DataSource(source).open(purpose)


def _read(path: Path, options: DataOptions) -> Parts:
    if path.is_dir():
        batches = find_batches(path)
        return (
            read_cifar(batches)
            if batches
            else _read_tree(open_folder(path, options.skip_unreadable), options)
        )
    if path.suffix.lower() in SUFFIXES:
        alone = Tree(path.parent, [path.name], path.parent.joinpath)
        parts = _read_shards(alone, options) or read_files(
            open_folder(path.parent, options.skip_unreadable), options, path.name
        )
        return parts if len(parts) > 1 else {"": next(iter(parts.values()))}
    if tarfile.is_tarfile(path):
        return read_cifar(path)
    if zipfile.is_zipfile(path):
        return _read_tree(open_zip(path), options)
    raise PoluError(f"{path} is not a folder, a zip, parquet or CSV file, or a CIFAR archive")


def _read_tree(tree: Tree, options: DataOptions) -> Parts:
    return _read_shards(tree, options) or read_files(tree, options)


def _read_shards(tree: Tree, options: DataOptions) -> Parts:
    """No parts if no parquet file holds pictures."""
    if not tree.ending(".parquet"):
        return {}
    from polu_export.data.parquet import read_parquet  # pyarrow is slow to import.

    return read_parquet(tree, options)
