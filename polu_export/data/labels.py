"""Whose word gives a picture its label and its split: a table's or its folder's."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from polu_export.data import columns
from polu_export.data.folder import Place
from polu_export.data.matching import loosely
from polu_export.data.options import NO_COLUMN, DataOptions
from polu_export.data.splits import split_of
from polu_export.data.table import Table, is_metadata, is_named_for_labels
from polu_export.errors import PoluError, explained


@dataclass
class Labelled:
    places: dict[str, Place]  # of each picture that is used
    missing: list[tuple[str, str]] = field(default_factory=list)  # a row's split, and its fault
    tables: list[str] = field(default_factory=list)  # those that were followed


def has_classes(folders: Mapping[str, Place]) -> bool:
    """Whether some split has two or more class folders."""
    pairs = {place for place in folders.values() if place.label}
    return len(pairs) > len({place.split for place in pairs})


def label_pictures(
    tables: Sequence[Table], folders: dict[str, Place], options: DataOptions, passed: bool
) -> Labelled:
    """With `passed`, the user has named the table, so folders do not compete with it."""
    classes = has_classes(folders) and not passed
    labels: dict[str, Sequence[str] | None] = {}
    for table in tables:
        with explained(f"cannot read {table.name}"):
            labels[table.name] = _labels_in(table, options.label_column, classes)
    if classes and not options.label_column:
        labels = _beside_classes(tables, labels, folders)
    by_table = any(labels.values())
    used = [t for t in tables if labels[t.name] or _adds_splits(t, folders) or passed]
    if not used:
        return Labelled(folders)
    found = Labelled({}, tables=[table.name for table in used])
    for table in used:
        _follow(table, labels[table.name], found)
    for name, (split, label) in found.places.items():
        own = folders[name]
        if split_of(split) == "train" and split_of(own.split) in ("validation", "test"):
            raise PoluError(
                f"{name} is for training by {found.tables[0]}, but not by its folder: pass "
                f"--no-splits to follow the table, or --split-column {NO_COLUMN}"
            )
        found.places[name] = Place(split or own.split, label if by_table else own.label)
    if by_table and not options.label_column:
        _require_one_spelling({place.label for place in found.places.values()})
    return found


def _labels_in(table: Table, choice: str | None, classes: bool) -> Sequence[str] | None:
    """Beside class folders, a column must say by its header that it holds the labels."""
    if choice is not None:
        header = columns.chosen(table.others, choice, "--label-column") if table.others else None
    elif named := columns.named_labels(table.others):
        header = columns.only(named, "--label-column")
    elif classes and not is_named_for_labels(table.name):
        return None
    elif marked := columns.one_hot(table.others):
        return marked
    else:
        header = columns.only(columns.could_be_labels(table.others), "--label-column")
    found = [columns.one_label(cell) for cell in table.others[header]] if header is not None else []
    return found if set(found) - {"", "-1"} else None


def _beside_classes(
    tables: Sequence[Table], labels: dict[str, Sequence[str] | None], folders: Mapping[str, Place]
) -> dict[str, Sequence[str] | None]:
    """The labels that replace the folders'. Raises if either may be meant."""
    listed = {name for table in tables for name in table.pictures if name}
    homes = {posixpath.dirname(name) for name in listed}
    complete = all(name in listed for name in folders if posixpath.dirname(name) in homes)
    names = {loosely(place.label) for place in folders.values()}
    spread = len({folders[name].label for name in listed}) > 1

    def agrees(table: Table, cells: Sequence[str]) -> bool:
        pairs = zip(table.pictures, cells, strict=True)
        return all(loosely(c) == loosely(folders[name].label) for name, c in pairs if name)

    replaced = False
    for table in tables:
        if any(agrees(table, cells) for cells in _rivals(table, labels[table.name])):
            continue
        if own := labels[table.name]:
            is_label = any(columns.plain(header) in columns.LABEL for header in table.others)
            if complete and (is_label or not spread) and not names & set(map(loosely, set(own))):
                replaced = True
                continue
        elif not _words_in(table) or (spread and is_metadata(table.name)):
            continue
        header = (columns.named_labels(table.others) or _words_in(table) or ["NAME"])[0]
        raise PoluError(
            f"the folders and {table.name} give different classes: pass --label-column {header!r} "
            f"for the table's, or --label-column {NO_COLUMN} for the folders'"
        )
    return labels if replaced else dict.fromkeys(labels)


def _rivals(table: Table, labels: Sequence[str] | None) -> Iterator[Sequence[str]]:
    yield from [labels] if labels else table.others.values()


def _words_in(table: Table) -> list[str]:
    """The columns that could be labels and hold more than numbers."""
    return [
        header
        for header in columns.could_be_labels(table.others)
        if any(c.isalpha() for cell in set(table.others[header]) for c in cell)
    ]


def _adds_splits(table: Table, folders: Mapping[str, Place]) -> bool:
    pairs = zip(table.pictures, table.splits, strict=True)
    return any(s and split_of(s) != split_of(folders[name].split) for name, s in pairs if name)


def _follow(table: Table, labels: Sequence[str] | None, found: Labelled) -> None:
    rows = zip(
        table.cells, table.pictures, table.splits, labels or [""] * len(table.cells), strict=True
    )
    for cell, name, split, label in rows:
        if name is None:
            fault = f"{table.name} names {cell!r}, which is the path of no picture, or of several"
            found.missing.append((split, fault))
            continue
        if labels and not label:
            raise PoluError(f"{cell} has no label in {table.name}: give it one, or remove its row")
        before = found.places.get(name, Place("", ""))
        for what, one, other in zip(("splits", "labels"), before, (split, label), strict=True):
            if one and other and one != other:
                raise PoluError(f"{name} has two {what}, {one} and, in {table.name}, {other}")
        found.places[name] = Place(split or before.split, label or before.label)


def _require_one_spelling(labels: set[str]) -> None:
    seen: dict[str, str] = {}
    for label in sorted(labels):
        if (other := seen.setdefault(loosely(label), label)) != label:
            raise PoluError(
                f"the labels {other!r} and {label!r} may be one class or two: spell them alike, or "
                "name their column with --label-column to keep them apart"
            )
