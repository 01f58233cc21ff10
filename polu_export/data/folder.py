"""What the folders above each picture say: its split and its class."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from polu_export.data.splits import is_plain_split, split_of
from polu_export.errors import PoluError

# Pictures by their name in the tree, each with the folders above it that are still unexplained.
_Placed = dict[str, tuple[str, ...]]


class Place(NamedTuple):
    """Each is "" where no folder gives it."""

    split: str
    label: str


def read_folders(root: Path, pictures: Iterable[str], splits: bool | None) -> dict[str, Place]:
    """`splits` is the user's word on whether folders with the names of splits are splits."""
    placed = {name: tuple(name.split("/")[:-1]) for name in pictures}
    placed = _unwrapped(placed, keep_splits=splits is not False)
    level = None if splits is False else _split_level(root, placed, bool(splits))
    parts: dict[str, _Placed] = {}
    for name, folders in placed.items():
        if level is None or len(folders) <= level:
            parts.setdefault("", {})[name] = folders
        else:
            parts.setdefault(folders[level], {})[name] = folders[:level] + folders[level + 1 :]
    places = {
        name: Place(split, folders[0] if folders else "")
        for split, part in parts.items()
        for name, folders in _unwrapped(part).items()
    }
    return {name: places[name] for name in placed}


def _unwrapped(placed: _Placed, keep_splits: bool = False) -> _Placed:
    """Without a single folder around all the others, such as an archive unpacks to."""
    while len(tops := {folders[0] for folders in placed.values() if folders}) == 1:
        below = {folders[1] for folders in placed.values() if folders[1:]}
        is_split = keep_splits and split_of(*tops) and not any(map(is_plain_split, below))
        if not below or is_split:
            break
        placed = {name: folders[1:] for name, folders in placed.items()}
    return placed


def _split_level(root: Path, placed: _Placed, told: bool) -> int | None:
    """0 for `train/cat/`, 1 for `cat/train/`, and None where the folders are classes alone."""
    below: dict[str, set[str]] = {}
    for folders in filter(None, placed.values()):
        below.setdefault(folders[0], set()).update(folders[1:2])
    splits = [name for name in below if split_of(name)]
    kinds, others = set(map(split_of, splits)), below.keys() - splits
    inner = set().union(*below.values())
    classes = set().union(*(below[name] for name in splits))
    if inner and all(map(split_of, inner)) and len(kinds) < 2 and all(below.values()):
        return 1
    if not splits:
        doubtful = len({split_of(name) for name in inner if is_plain_split(name)}) > 1
        return _in_doubt(root, sorted(inner), 1, told) if doubtful else None
    if classes:
        alike = len(classes) > 1 and inner == classes
        return 0 if len(kinds) > 1 or alike or not others else _in_doubt(root, [*below], 0, told)
    if len(kinds) == 1 and (others or splits[1:]):  # `train/` beside `ship/` is a class.
        return 0 if told else None
    return 0 if not others and len(kinds) == len(splits) else _in_doubt(root, [*below], 0, told)


def _in_doubt(root: Path, names: list[str], level: int, told: bool) -> int:
    if not told:
        raise PoluError(
            f"the folders {', '.join(names[:8])} in {root} may be splits or classes: pass --splits "
            "or --no-splits"
        )
    return level
