"""Image data sets as people have them."""

import os
import tarfile
from pathlib import Path

from polu_export.data.cifar import find_batches, read_cifar
from polu_export.data.dataset import Dataset, NoSuchSplitError, Split
from polu_export.data.download import ARCHIVES, fetch
from polu_export.data.folder import read_folder
from polu_export.data.images import is_hidden
from polu_export.errors import PoluError, explained

__all__ = ["Dataset", "Split", "locate", "open_dataset"]


def locate(source: str | os.PathLike[str]) -> str:
    """A spelling of `source` that means the same from any working directory."""
    path = Path(source)
    return str(path.resolve()) if path.exists() else str(source)


def open_dataset(source: str | os.PathLike[str], split: Split, or_other: bool = False) -> Dataset:
    """One split of `source`, or all of it if it is not divided into splits."""
    try:
        return _open(source, split)
    except NoSuchSplitError:
        if not or_other:
            raise
        return _open(source, "train" if split == "test" else "test")


def _open(source: str | os.PathLike[str], split: Split) -> Dataset:
    path = Path(source)
    if not path.exists():
        if str(source) not in ARCHIVES:
            raise PoluError(f"no data at {source}: pass a path, 'cifar10' or 'cifar100'")
        path = fetch(str(source))
    with explained(f"cannot read {path}"):
        dataset = _read(path, split)
    if not len(dataset):
        raise PoluError(f"{path} holds no images")
    return dataset


def _read(path: Path, split: Split) -> Dataset:
    if shards := _find_shards(path):
        from polu_export.data.parquet import read_parquet  # pyarrow is slow to import.

        return read_parquet(path, shards, split)
    if path.is_file():
        if not tarfile.is_tarfile(path):
            raise PoluError(f"{path} is not a CIFAR archive, a parquet file or a folder")
        return read_cifar(path, split)
    batches = find_batches(path)
    return read_cifar(batches, split) if batches else read_folder(path, split)


def _find_shards(path: Path) -> list[Path]:
    found = [path] if path.is_file() else [*path.glob("*"), *path.glob("*/*.parquet")]
    return sorted(p for p in found if p.suffix.lower() == ".parquet" and not is_hidden(p.name))
