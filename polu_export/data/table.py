"""Reading a table that lists pictures: CSV, TSV, JSON lines or parquet."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePosixPath

from polu_export.data import columns
from polu_export.data.columns import Columns
from polu_export.data.lookup import Lookup
from polu_export.data.options import DataOptions
from polu_export.data.splits import is_plain_split, split_of, words_of
from polu_export.data.tree import Tree, is_picture

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_HEAD = 1000  # the rows in which a table must first name a picture
_Row = list[str]


@dataclass(frozen=True)
class Table:
    name: str
    cells: Sequence[str]  # the column of pictures
    pictures: Sequence[str | None]  # what each of them names, if that is there
    splits: Sequence[str]  # "" where the table does not say
    others: Columns
    skipped: int  # rows above the header


def is_named_for_labels(table: str) -> bool:
    stem = PurePosixPath(table).stem
    return bool(split_of(stem) or {"label", "labels"}.intersection(words_of(stem)))


def is_metadata(table: str) -> bool:
    """Hugging Face's name for a table that may say anything of the pictures."""
    return PurePosixPath(table).stem == "metadata"


def read_table(tree: Tree, name: str, lookup: Lookup, options: DataOptions) -> Table | None:
    """None if it names no picture that is there."""

    def names_a_picture(row: _Row) -> bool:
        return any(lookup.matches(cell, name) for cell in row)

    for reader in _readings(tree, name):
        rows = ([cell.strip() for cell in row] for row in reader if any(map(str.strip, row)))
        head = list(islice(rows, _HEAD))
        if any(map(names_a_picture, head)):
            break
    else:
        return None
    first = next(i for i, r in enumerate(head) if any(map(is_picture, r)) or names_a_picture(r))
    # The header is the last row before the pictures that has a usual name, or else any last row.
    above = head[: first + (not any(map(is_picture, head[first])))]
    known = [i for i, row in enumerate(above) if any(map(columns.is_known_header, row))]
    at = known[-1] if known else first - 1
    found = _by_column(head[at] if at >= 0 else [], [*head[at + 1 :], *rows])
    if (header := _picture_column(found, name, lookup, options.image_column)) is None:
        return None
    cells = found.pop(header)
    pictures = [
        lookup.find(cell, name, row) for cell, *row in zip(cells, *found.values(), strict=True)
    ]
    labels = [options.label_column] if options.label_column else columns.named_labels(found)
    unlabelled = {header: found[header] for header in found if header not in labels}
    if splits := columns.find_splits(unlabelled, options.split_column):
        del found[splits[0]]
    each = splits[1] if splits else [_split_in(name)] * len(cells)
    return Table(name, cells, pictures, each, found, max(0, at))


def _split_in(table: str) -> str:
    path = PurePosixPath(table)
    folder = path.parent.name
    return split_of(path.stem) or (folder if is_plain_split(folder) else "")


def _readings(tree: Tree, name: str) -> Iterator[Iterator[_Row]]:
    """Its rows; for text, with each separator that it holds."""
    content = tree.read(name)
    if name.lower().endswith(".parquet"):
        import pyarrow.parquet as pq

        yield _from_records(pq.read_table(io.BytesIO(content)).to_pylist())
        return
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("save it as UTF-8 (in Excel, as 'CSV UTF-8')") from None
    if name.lower().endswith(".jsonl"):
        yield _from_records([json.loads(line) for line in text.split("\n") if line.strip()])
        return
    for separator in [c for c in "\t;,|" if c in text] or ",":
        yield csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _from_records(records: list[dict[str, object]]) -> Iterator[_Row]:
    yield (keys := list(dict.fromkeys(key for record in records for key in record)))
    for record in records:
        yield ["" if record.get(key) is None else str(record[key]) for key in keys]


def _by_column(header: _Row, rows: list[_Row]) -> dict[str, Sequence[str]]:
    found: dict[str, Sequence[str]] = {}
    for i in range(max(map(len, rows), default=0)):
        if any(cells := [row[i] if i < len(row) else "" for row in rows]):
            name = header[i] if i < len(header) and header[i] not in found else str(i + 1)
            found[name] = cells
    return found


def _picture_column(found: Columns, table: str, lookup: Lookup, choice: str | None) -> str | None:
    """File names come before names without a suffix, and then a header that speaks of pictures."""
    if choice is not None:
        return columns.chosen(found, choice, "--image-column")
    labels = columns.named_labels(found)
    fit = [
        header
        for header, cells in found.items()
        if any(lookup.matches(cell, table) for cell in cells[:_HEAD])
    ]
    files = [header for header in fit if any(map(is_picture, found[header][:_HEAD]))]
    labels += [h for h in fit if columns.is_boolean(found[h]) and len(found[h]) > 2]
    fit = files or [h for h in fit if h not in labels and not columns.is_row_number(h)]
    return columns.only([h for h in fit if columns.speaks_of_pictures(h)] or fit, "--image-column")
