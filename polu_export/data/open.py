"""Finding out what kind of data a path holds, and choosing a split of it."""

import os
import tarfile
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from polu_export.data.cifar import find_batches, read_cifar
from polu_export.data.dataset import Dataset, Parts
from polu_export.data.download import ARCHIVES, fetch
from polu_export.data.folder import read_folder
from polu_export.data.splits import NoSuchSplitError, Split, is_plain_split, split_of
from polu_export.data.table import find_tables, read_tables
from polu_export.data.tree import Tree, open_folder, open_zip
from polu_export.errors import PoluError, explained

Data = str | os.PathLike[str]
Purpose = Literal["train", "test"]
_LABEL_TABLES = ("metadata", "labels")
_SPLITS: dict[Purpose, tuple[Split, ...]] = {"train": ("train",), "test": ("test", "validation")}


def locate(source: Data) -> str:
    """A spelling of `source` that means the same from any working directory."""
    path = Path(source)
    return str(path.resolve()) if path.exists() else str(source)


def open_dataset(source: Data, purpose: Purpose, or_other: bool = False) -> Dataset:
    """The split of `source` for this purpose, or all of it if it is not divided into splits."""
    path = Path(source)
    if not path.exists():
        if str(source) not in ARCHIVES:
            raise PoluError(f"no data at {source}: pass a path, 'cifar10' or 'cifar100'")
        path = fetch(str(source))
    with explained(f"cannot read {path}"):
        parts = _read(path)
        dataset = _choose(parts, purpose, path)
        if dataset is None and or_other:
            dataset = _choose(parts, "train" if purpose == "test" else "test", path)
    if dataset is None:
        raise NoSuchSplitError(
            f"{path} has no {purpose} split, only {', '.join(parts)}: pass the part that you mean"
        )
    if not len(dataset):
        raise PoluError(f"{path} holds no images")
    return dataset


def _choose(parts: Parts, purpose: Purpose, path: Path) -> Dataset | None:
    if list(parts) == [""]:
        return parts[""]()
    unlabelled = None
    for split in _SPLITS[purpose]:
        names = [name for name in parts if split_of(name) == split]
        names = [name for name in names if is_plain_split(name)] or names
        if len(names) > 1:
            raise PoluError(
                f"both {' and '.join(names)} in {path} may be the {split} split: pass one"
            )
        if names:
            found = parts[names[0]]()
            notes = (f"splits found: {', '.join(filter(None, parts))}", *found.notes)
            found = replace(found, split=split, notes=notes)
            if len(found.classes) > 1 or (found.classes and len(parts) == 1):
                return found
            unlabelled = unlabelled or found
    return unlabelled


def _read(path: Path) -> Parts:
    if path.is_dir():
        batches = find_batches(path)
        return read_cifar(batches) if batches else _read_tree(open_folder(path))
    if path.suffix.lower() == ".parquet":
        parts = _read_tree(Tree(path.parent, [path.name], path.parent.joinpath))
    elif path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
        parts = read_tables(open_folder(path.parent), [path.name])
        if not parts:
            raise PoluError(f"{path} needs a column of labels and one of pictures below its folder")
    elif tarfile.is_tarfile(path):
        return read_cifar(path)
    elif zipfile.is_zipfile(path):
        return _read_tree(open_zip(path))
    else:
        raise PoluError(f"{path} is not a folder, a zip, parquet or CSV file, or a CIFAR archive")
    return parts if len(parts) > 1 else {"": next(iter(parts.values()))}


def _read_tree(tree: Tree) -> Parts:
    tables = find_tables(tree)
    if shards := [name for name in tree.ending(".parquet") if name not in tables]:
        if not tree.root.is_dir():
            raise PoluError(f"{tree.root} holds parquet files: unpack it")
        from polu_export.data.parquet import read_parquet  # pyarrow is slow to import.

        return read_parquet(tree.root, shards)
    by_folder = read_folder(tree)
    folders = _classes(by_folder) if tables else set()
    if len(folders) < 2 or any(Path(name).stem.lower() in _LABEL_TABLES for name in tables):
        return read_tables(tree, tables) or by_folder
    for table in tables:  # Beside class folders, a table that we cannot read is a stray file.
        labels: set[str] = set()
        with suppress(PoluError):
            labels = _classes(read_tables(tree, [table]))
        if labels - folders and len(labels) != len(folders):
            raise PoluError(
                f"the folders in {tree.root} and {table} give different classes: pass the table "
                "as --data, or move it away"
            )
    return by_folder


def _classes(parts: Parts) -> set[str]:
    return {name for part in parts.values() for name in part().classes}
