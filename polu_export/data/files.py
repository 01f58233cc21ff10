"""Data that is picture files, in folders or with tables."""

import re
from collections import Counter
from functools import partial

import numpy as np

from polu_export.data import columns
from polu_export.data.dataset import Dataset, Part, Parts, number
from polu_export.data.folder import read_folders
from polu_export.data.images import READABLE
from polu_export.data.labels import Labelled, has_classes, label_pictures
from polu_export.data.lookup import Lookup
from polu_export.data.options import NO_COLUMN, DataOptions
from polu_export.data.splits import split_of
from polu_export.data.table import SUFFIXES, Table, is_metadata, is_named_for_labels, read_table
from polu_export.data.tree import Tree, is_picture
from polu_export.errors import PoluError, explained, warn
from polu_export.util.text import some

_NAMES_A_FILE = re.compile("|".join(map(re.escape, READABLE)).encode(), re.IGNORECASE)


def read_files(tree: Tree, options: DataOptions, passed: str | None = None) -> Parts:
    """`passed` is the one table to follow, if the user has named it."""
    pictures = tree.ending(*READABLE)
    if others := sorted(set(filter(is_picture, tree.names)) - set(pictures)):
        warn(f"Left out {len(others)} pictures in formats that we do not read: {some(others)}.")
    if not pictures:
        raise PoluError(f"{tree.root} holds no pictures, parquet files or CIFAR batches")
    if passed:
        with explained(f"cannot read {tree.root / passed}"):
            if not (table := read_table(tree, passed, Lookup(pictures), options)):
                raise ValueError("it names none of the pictures below its folder")
        tables = [table]
        folders = read_folders(tree.root, filter(None, table.pictures), options.splits)
    else:
        folders = read_folders(tree.root, pictures, options.splits)
        tables = _find_tables(tree, pictures, options, has_classes(folders))
    found = label_pictures(tables, folders, options, bool(passed))
    if unlisted := [name for name in pictures if name not in found.places]:
        warn(
            f"Left out {len(unlisted)} pictures that {some(found.tables)} omits: {some(unlisted)}."
        )
    for table in (t for t in tables if t.skipped and t.name in found.tables):
        warn(f"Left out {table.skipped} rows above the header of {table.name}.")
    counts = Counter(place.split for place in found.places.values())
    return {s: Part(n, partial(_dataset, tree, found, s, options)) for s, n in counts.items()}


def _find_tables(
    tree: Tree, pictures: list[str], options: DataOptions, classes: bool
) -> list[Table]:
    """Those that list pictures. A competition's sample answers are no labels."""
    if options.label_column == options.split_column == NO_COLUMN:
        return []
    names = [name for name in tree.ending(*SUFFIXES) if "submission" not in name.lower()]
    lookup, tables, unused = Lookup(pictures if names else ()), [], []
    asked = {options.image_column, options.label_column, options.split_column} - {None, NO_COLUMN}
    for name in names:
        # Beside class folders, a stray table may have any form, and numbers that name pictures.
        stray = classes and not (asked or is_named_for_labels(name) or is_metadata(name))
        try:
            with explained(f"cannot read {tree.root / name}"):
                table = read_table(tree, name, lookup, options)
        except PoluError:
            if not stray or _NAMES_A_FILE.search(tree.read(name).replace(b"\0", b"")):
                raise
            table = None
        if table and (not stray or _is_deliberate(table)):
            tables.append(table)
        else:
            unused.append(name)
    if unused:
        warn(f"Left out {len(unused)} tables that do not list the pictures: {some(unused)}.")
    if asked and not tables:
        raise PoluError(f"{tree.root} has no table that lists its pictures, so it has no columns")
    return tables


def _is_deliberate(table: Table) -> bool:
    return bool(
        any(map(is_picture, table.cells)) or columns.named_labels(table.others) or any(table.splits)
    )


def _dataset(tree: Tree, found: Labelled, split: str, options: DataOptions) -> Dataset:
    for own, fault in found.missing:
        if not own or split_of(own) == split_of(split):
            if not options.skip_unreadable:
                raise PoluError(f"{fault}: mend it, or pass --skip-unreadable")
            warn(f"Left out a row: {fault}.")
    labels = {name: place.label for name, place in found.places.items() if place.split == split}
    loose = [name for name, label in labels.items() if not label]
    labelled = not loose or len(set(labels.values())) > 2
    if labelled and loose:
        warn(f"Left out {len(loose)} pictures that have no class: {some(loose)}.")
    names = [name for name, label in labels.items() if label or not labelled]
    places, classes = number([labels[name] for name in names]) if labelled else (None, ())
    return Dataset(
        np.arange(len(names)),
        lambda rows: ((tree.open(names[row]), f"{tree.root}/{names[row]}") for row in rows),
        places,
        classes,
        "table" if found.tables else "folders",
        notes=(f"read by {some(found.tables)}",) if found.tables else (),
    )
