"""Pictures whose labels stand in a table: CSV, or Hugging Face's `metadata` files."""

import csv
import io
import json
import posixpath
from collections.abc import Sequence
from functools import partial

from polu_export.data.dataset import Dataset, Parts
from polu_export.data.folder import from_files
from polu_export.data.splits import split_of
from polu_export.data.tree import Tree, is_picture
from polu_export.errors import PoluError, explained

LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "class_name", "category", "target")
_SPLIT_COLUMNS = ("split", "set", "subset")
_Row = list[str]


def find_tables(tree: Tree) -> list[str]:
    named = tree.ending("metadata.parquet", "metadata.jsonl")
    return named + [name for name in tree.ending(".csv", ".tsv") if name.count("/") < 3]


def read_tables(tree: Tree, tables: Sequence[str]) -> Parts:
    """No parts if no table gives labels to pictures."""
    parts: Parts = {}
    sources: dict[str, str] = {}
    for table in tables:
        if "submission" in table.lower():  # A competition's sample answers are no labels.
            continue
        with explained(f"cannot read {tree.root / table}"):
            found = _read_table(tree, table)
        for name, part in found.items():
            if sources.setdefault(name, table) != table:
                raise PoluError(f"both {sources[name]} and {table} label {tree.root}: pass one")
            parts[name] = part
    return parts


def _read_table(tree: Tree, table: str) -> Parts:
    rows = [[cell.strip() for cell in row] for row in _rows(tree, table)]
    rows = [row for row in rows if sum(map(bool, row)) and not row[0].startswith("#")]
    width = max(map(len, rows), default=0)
    rows = [row + [""] * (width - len(row)) for row in rows]
    files = _Files(tree, table)
    hits = [sum(bool(files.find(row[i])) for row in rows[:100]) for i in range(width)]
    if not any(hits):
        return {}
    # Labels and row numbers may be the stems of pictures too: prefer full, distinct, headed names.
    column = max(
        (i for i in range(width) if hits[i]),
        key=lambda i: (is_picture(rows[-1][i]), len({row[i] for row in rows}), bool(rows[0][i])),
    )
    first = next(i for i, row in enumerate(rows) if files.find(row[column]))
    above = [row for row in rows[:first] if not is_picture(row[column])]
    header = [cell.lower() for cell in above[-1]] if above else [""] * width
    rows = rows[len(above) :]
    split = next((header.index(name) for name in _SPLIT_COLUMNS if name in header), None)
    label = _label_column(header, rows, {column, split})
    if label is None:
        return {}
    named = next((part for part in table.split("/") if split_of(part)), "")
    groups: dict[str, list[_Row]] = {}
    for row in rows:
        folders = (files.find(row[column]) or "").split("/")[:-1]
        by_folder = next(
            (part for part in folders[:1] if split_of(part) and part != row[label]), ""
        )
        name = row[split] if split is not None else named or by_folder
        groups.setdefault(name, []).append([row[column], row[label]])
    return {name: partial(_labelled, files, group) for name, group in groups.items()}


def _rows(tree: Tree, table: str) -> list[_Row]:
    content = tree.read(table)
    if table.endswith(".parquet"):
        import pyarrow.parquet as pq

        records = pq.read_table(io.BytesIO(content)).to_pylist()
    elif table.endswith(".jsonl"):
        records = [json.loads(line) for line in content.splitlines() if line.strip()]
    else:
        text = content.decode("utf-8-sig")
        delimiter = max(",;\t|", key=lambda c: sum(c in line for line in text.splitlines()[:50]))
        lines = io.StringIO(text, newline="")
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    keys = list(records[0]) if records else []
    return [keys, *([str("" if r.get(k) is None else r[k]) for k in keys] for r in records)]


def _label_column(header: _Row, rows: list[_Row], taken: set[int | None]) -> int | None:
    free = [i for i in range(len(header)) if i not in taken and any(row[i] for row in rows)]
    for name in LABEL_COLUMNS:
        if named := [i for i in free if header[i] == name]:
            return named[0]
    # Row numbers, captions and the like differ in every row.
    free = [i for i in free if len({row[i] for row in rows}) < len(rows)]
    if len(free) > 1:
        names = ", ".join(header[i] or f"column {i + 1}" for i in free)
        raise ValueError(f"the labels may be any of {names}: name their column 'label'")
    return free[0] if free else None


class _Files:
    """Finds the picture that a cell names: by its path, its name alone, or without its suffix."""

    def __init__(self, tree: Tree, table: str) -> None:
        self.tree, self.table = tree, table
        self._by_ending: dict[str, list[str]] = {}
        for name in filter(is_picture, tree.names):
            for spelling in (name, name.rpartition(".")[0]):
                parts = spelling.split("/")
                for i in range(len(parts)):
                    self._by_ending.setdefault("/".join(parts[i:]), []).append(name)

    def find(self, cell: str) -> str | None:
        cell, home = posixpath.normpath(cell.replace("\\", "/")), posixpath.dirname(self.table)
        cell = cell.removeprefix(f"{self.tree.root.resolve().as_posix()}/")
        found = self._by_ending.get(posixpath.join(home, cell)) or self._by_ending.get(cell, [])
        if len(found) > 1:  # `train.csv` speaks of `train/1.png`, not of `test/1.png`.
            exact = [name for name in found if name == posixpath.join(home, cell)]
            found = exact or [n for n in found if split_of(n) == split_of(self.table)] or found
        if len(found) > 1 and is_picture(cell):
            raise ValueError(f"{cell} may be {found[0]} or {found[1]}: give its folder too")
        return found[0] if len(found) == 1 else None


def _labelled(files: _Files, rows: list[_Row]) -> Dataset:
    labels: dict[str, str] = {}
    with explained(f"cannot read {files.tree.root / files.table}"):
        withheld = not any(label for _, label in rows)
        for cell, label in rows:
            if (name := files.find(cell)) is None:
                raise ValueError(f"it names {cell!r}, and there is no such picture")
            if not label and not withheld:
                raise ValueError(f"{cell} has no label")
            label = label.removesuffix(".0") if label.removesuffix(".0").isdecimal() else label
            if labels.setdefault(name, label) != label:
                raise ValueError(f"{cell} has two labels, {labels[name]} and {label}")
    note = f"labels from {files.table}"
    return from_files(files.tree, list(labels), None if withheld else [*labels.values()], (note,))
