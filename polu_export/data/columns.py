"""Which column of a table holds what. Each rule finds one column, or stops and names the flag."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from polu_export.data.matching import AND
from polu_export.data.options import NO_COLUMN
from polu_export.data.splits import is_plain_split, split_of, words_of

Columns = Mapping[str, Sequence[str]]  # each column's cells, by its header or its number from 1

# Headers are compared by their words, so `Class Name` is `class_name`.
LABEL = ("label", "labels", "fine label")
_OTHER_LABELS = ("class", "class name", "category", "target")
_PICTURE_WORDS = {"image", "images", "img", "picture", "photo", "file", "filename", "filenames"}
_PICTURE_WORDS |= {"path", "paths", "filepath", "filepaths"}
_SPLITS = ("split", "set", "subset", "partition")
_ROW_NUMBERS = ("", "index", "row", "unnamed")  # as pandas and R write them
_YES, _NO = {"1", "1.0", "true", "yes"}, {"0", "0.0", "false", "no"}


def plain(header: str) -> str:
    return " ".join(words_of(header))


def is_known_header(header: str) -> bool:
    return speaks_of_pictures(header) or plain(header) in (*LABEL, *_OTHER_LABELS, *_SPLITS, "id")


def speaks_of_pictures(header: str) -> bool:
    return bool(_PICTURE_WORDS.intersection(words_of(header)))


def is_row_number(header: str) -> bool:
    return header.lower().partition(":")[0] in _ROW_NUMBERS


def chosen(headers: Iterable[str], choice: str, flag: str) -> str | None:
    """The column that a flag names."""
    headers = list(headers)
    found = [h for h in headers if h == choice] or [
        h for h in headers if h.lower() == choice.lower()
    ]
    if not found and choice != NO_COLUMN:
        raise ValueError(f"{flag} {choice} is none of its columns, which are {', '.join(headers)}")
    return only(found, flag)


def only(candidates: Sequence[str], flag: str) -> str | None:
    if len(candidates) > 1:
        listed = " or ".join(f"{flag} {name!r}" for name in candidates[:8])
        raise ValueError(f"{len(candidates)} of its columns fit: pass {listed}")
    return candidates[0] if candidates else None


def named_labels(headers: Iterable[str]) -> list[str]:
    headers = list(headers)
    found = ([h for h in headers if plain(h) in names] for names in (LABEL, _OTHER_LABELS))
    return next(filter(None, found), [])


def could_be_labels(columns: Columns) -> list[str]:
    """Captions and identifiers differ in every row, and a constant says nothing."""
    return [
        header
        for header, cells in columns.items()
        if 1 < len(set(cells)) < len(cells) and not is_row_number(header)
    ]


def one_hot(columns: Columns) -> list[str] | None:
    """Each row's labels, if there is a column of 0 and 1 for each of two or more classes."""
    marks = {h: [cell.lower() in _YES for cell in c] for h, c in columns.items() if is_boolean(c)}
    rows = [
        [h for h, on in zip(marks, row, strict=True) if on]
        for row in zip(*marks.values(), strict=True)
    ]
    if len(marks) < 2 or not (all(rows) or any(row[1:] for row in rows)):
        return None
    return [one_label(row) for row in rows]


def one_label(cell: object) -> str:
    """A list of one label is that label, and 3.0 is 3."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, SyntaxError):
            cell = ast.literal_eval(cell)
    if isinstance(cell, list):
        return AND.join(sorted(map(one_label, cell))) or AND
    whole = str(cell).removesuffix(".0")
    return whole if whole.removeprefix("-").isdecimal() else str(cell)


def find_splits(columns: Columns, choice: str | None) -> tuple[str, Sequence[str]] | None:
    """The column of splits, and each row's split."""
    if choice is None:
        header = only([h for h in columns if _holds_splits(h, columns[h])], "--split-column")
    else:
        header = chosen(columns, choice, "--split-column")
    if header is None:
        return None
    cells = columns[header]
    if (marked := split_of(header)) and is_boolean(cells):  # Such as `is_valid`.
        other = "test" if marked == "train" else "train"
        return header, [marked if cell.lower() in _YES else other for cell in cells]
    if not any(map(split_of, set(cells))):
        raise ValueError(
            f"its column {header!r} holds {', '.join(sorted(set(cells))[:4])}, and not train, "
            f"validation or test: write those, or pass --split-column {NO_COLUMN}"
        )
    return header, [cell.lower() for cell in cells]


def _holds_splits(header: str, cells: Sequence[str]) -> bool:
    values = set(cells) - {""}
    names = {value for value in values if is_plain_split(value)}
    by_name = plain(header) in _SPLITS or (split_of(header) and is_boolean(cells))
    return bool(values and (by_name or names == values or len(set(map(split_of, names))) > 1))


def is_boolean(cells: Sequence[str]) -> bool:
    return {cell.lower() for cell in set(cells)} <= _YES | _NO
