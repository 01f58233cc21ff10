"""A folder per class, or a plain folder of unlabelled pictures."""

from pathlib import Path

import numpy as np

from polu_export.data.dataset import SPLIT_NAMES, Dataset, NoSuchSplitError, Split
from polu_export.data.images import find_images, is_hidden, read_image
from polu_export.errors import PoluError


def read_folder(root: Path, split: Split) -> Dataset:
    splits = _split_folders(root)
    if splits:
        name = next((name for name in SPLIT_NAMES[split] if name in splits), None)
        if name is None:
            raise NoSuchSplitError(f"{root} has no {split} split: pass the folder that you mean")
        root = splits[name]
    groups = {sub.name: found for sub in _subfolders(root) if (found := find_images(sub))}
    paths = [path for found in groups.values() for path in found] or find_images(root)
    if not paths:
        raise PoluError(f"{root} holds no pictures, parquet files or CIFAR batches")
    sizes = [len(found) for found in groups.values()]
    return Dataset(
        rows=np.arange(len(paths)),
        read=lambda rows, size: (read_image(paths[row], size) for row in rows),
        labels=np.repeat(np.arange(len(groups)), sizes) if groups else None,
        classes=tuple(groups) or None,
        split=split if splits else None,
    )


def _subfolders(root: Path) -> list[Path]:
    return sorted(sub for sub in root.iterdir() if sub.is_dir() and not is_hidden(sub.name))


def _split_folders(root: Path) -> dict[str, Path]:
    """`train/`, `test/` and the like. Beside `car/` and `ship/`, `train/` is a class."""
    folders = {sub.name.lower(): sub for sub in _subfolders(root)}
    known = {name for names in SPLIT_NAMES.values() for name in names}
    splits = {name: sub for name, sub in folders.items() if name in known}
    if len(splits) < 2 and any(find_images(folders[name]) for name in folders.keys() - known):
        return {}
    return splits
