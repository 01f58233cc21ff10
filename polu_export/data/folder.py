"""A folder per class, with or without splits, or a plain folder of unlabelled pictures."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from polu_export.data.dataset import Dataset, Parts, number
from polu_export.data.splits import is_plain_split, split_of
from polu_export.data.tree import Tree, is_picture
from polu_export.errors import PoluError

# Pictures by their name in the tree, each with the folders above it that are still unexplained.
Placed = dict[str, tuple[str, ...]]


def read_folder(tree: Tree) -> Parts:
    placed = {name: tuple(name.split("/")[:-1]) for name in tree.names if is_picture(name)}
    if not placed:
        raise PoluError(f"{tree.root} holds no pictures, parquet files or CIFAR batches")
    placed = _unwrapped(placed, keep_splits=True)
    level = _split_level(tree, placed)
    if level is None:
        return {"": partial(_by_class, tree, placed)}
    parts: dict[str, Placed] = {}
    for name, folders in placed.items():
        if len(folders) > level:
            parts.setdefault(folders[level], {})[name] = folders[:level] + folders[level + 1 :]
    return {name: partial(_by_class, tree, _unwrapped(part)) for name, part in parts.items()}


def from_files(
    tree: Tree, names: Sequence[str], labels: Sequence[str] | None, notes: tuple[str, ...] = ()
) -> Dataset:
    places, classes = number(labels) if labels else (None, ())
    return Dataset(
        np.arange(len(names)),
        lambda rows: ((tree.open(names[row]), f"{tree.root}/{names[row]}") for row in rows),
        places,
        classes,
        notes=notes,
    )


def _unwrapped(placed: Placed, keep_splits: bool = False) -> Placed:
    """Without a single folder around all the others, such as an archive unpacks to."""
    while len(tops := {folders[0] for folders in placed.values() if folders}) == 1:
        below = {folders[1] for folders in placed.values() if folders[1:]}
        is_split = keep_splits and split_of(*tops) and not any(map(is_plain_split, below))
        if not below or is_split:
            break
        placed = {name: folders[1:] for name, folders in placed.items()}
    return placed


def _split_level(tree: Tree, placed: Placed) -> int | None:
    """0 for `train/cat/`, 1 for `cat/train/`, and None where the folders are classes alone."""
    below: dict[str, set[str]] = {}
    for folders in filter(None, placed.values()):
        below.setdefault(folders[0], set()).update(folders[1:2])
    if below and all(inner and all(map(split_of, inner)) for inner in below.values()):
        return 1
    splits = [name for name in below if split_of(name)]
    others = [name for name in below if name not in splits]
    kinds = {split_of(name) for name in splits}
    classes = {inner for name in splits for inner in below[name]}
    if classes:  # Beside `car/red/` and `ship/sail/`, `train/steam/` is a class.
        alike = not any(below[name] - classes for name in others)
        return 0 if len(kinds) > 1 or (alike and len(classes) > 1) or not others else None
    if not others:  # `freight_train/` and `passenger_train/` are classes.
        return 0 if splits and len(kinds) == len(splits) else None
    if sum(map(is_plain_split, splits)) > 1:
        raise PoluError(
            f"cannot tell whether {', '.join(below)} in {tree.root} are splits or classes: "
            "pass the folder that you mean"
        )
    return None


def _by_class(tree: Tree, placed: Placed) -> Dataset:
    labelled = {name: folders[0] for name, folders in placed.items() if folders}
    if len(set(labelled.values())) < 2 and len(labelled) < len(placed):
        return from_files(tree, list(placed), None)
    loose = len(placed) - len(labelled)
    notes = (f"{loose} pictures outside the class folders are left out",) if loose else ()
    return from_files(tree, list(labelled), list(labelled.values()), notes)
