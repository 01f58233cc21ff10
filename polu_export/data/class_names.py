"""The value of `--classes`: names, or a file of them as people have it."""

import ast
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polu_export.errors import ConflictError, PoluError, explained

_SYNSET = re.compile(r"(n\d{8})[\s,]+(.+)")
_INDEX_FIRST = re.compile(r"(?P<index>\d+)\s*[:,;\t ]\s*(?P<name>.+)")
_INDEX_LAST = re.compile(r"(?P<name>.+?)\s*[:,;\t ]\s*(?P<index>\d+)")
_LITERAL = re.compile(r"\s*[{\[]\s*[\d'\"]")
_NOT_A_NAME = re.compile(r"[\t;]|,\S|,$|^['\"]")  # what shows a table's row, or code


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    ids: tuple[str, ...] | None = None  # such as ImageNet's n01440764, which name its folders
    required: bool = True  # False for names that a file may well hold for another purpose


def read_classes(value: str | os.PathLike[str] | Sequence[str]) -> Classes:
    if not isinstance(value, str | os.PathLike):
        return _checked([str(name) for name in value], "--classes")
    if not os.path.isfile(value):  # noqa: PTH113 (Path raises on a list too long for a file name)
        if "," not in str(value) and (Path(value).suffix or os.sep in str(value)):
            raise PoluError(f"--classes {value} is neither a file nor names with commas between")
        return _checked(str(value).split(","), f"--classes {value}")
    with explained(f"cannot read {value}"):
        text = Path(value).read_text("utf-8-sig")
        if Path(value).suffix.lower() == ".json":
            entries = _from_json(json.loads(text))
        else:
            entries = _from_json(parse_literal(text)) if _LITERAL.match(text) else _from_lines(text)
    return _checked(entries, f"--classes {value}")


def classes_from(content: Any, origin: str) -> Classes:
    """From a list of names, or a dict between indices and names."""
    with explained(f"cannot read {origin}"):
        return _checked(_from_json(content), origin)


def parse_literal(text: str) -> Any:
    """A list or a dict as Python prints it, which covers JSON's too."""
    return ast.literal_eval(text.strip())


def renamed(own: Classes | None, new: Classes) -> Classes:
    """Other names are allowed. The same names in other places would swap the answers."""
    if own is None or (not own.required and len(own.names) != len(new.names)):
        return new
    if len(own.names) != len(new.names):
        raise ConflictError(f"there are {len(new.names)} class names for {len(own.names)} classes")
    known = {name.casefold() for name in own.names}
    for i, (before, after) in enumerate(zip(own.names, new.names, strict=True)):
        if after.casefold() in known and after.casefold() != before.casefold():
            raise ConflictError(
                f"--classes would reorder the model's own: its class {i} is {before!r}, "
                f"not {after!r}"
            )
    return Classes(new.names, new.ids or own.ids)


def _from_json(content: Any) -> Any:
    if not isinstance(content, dict):
        return list(content) if isinstance(content, tuple) else content
    content = content.get("id2label") or content.get("label_names") or content
    if isinstance(content, list):
        return content
    if all(isinstance(index, int) for index in content.values()):  # As `class_to_idx`.
        return _by_index([(index, name) for name, index in content.items()])
    if not all(str(key).isdecimal() for key in content):
        raise ValueError("an object must map each index to a name, or hold `id2label`")
    return _by_index([(int(key), entry) for key, entry in content.items()])


def _from_lines(text: str) -> list[Any]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if all(synsets := [_SYNSET.fullmatch(line) for line in lines]):
        return [list(match.groups()) for match in synsets if match]
    for form in (_INDEX_FIRST, _INDEX_LAST):
        pairs = [(int(m["index"]), m["name"]) for line in lines if (m := form.fullmatch(line))]
        indices, distinct = sorted(index for index, _ in pairs), len({name for _, name in pairs})
        spaced = form is _INDEX_LAST and not all(re.search(r"[:,;\t]", line) for line in lines)
        if indices == list(range(len(lines))) and not spaced:
            return _by_index(pairs)
        # `grade 1` and `grade 2` are names, since nothing else tells them apart.
        if len(pairs) == distinct == len(lines) > 1 and indices[-1] - indices[0] == distinct - 1:
            raise ValueError(
                f"the number in {lines[0]!r} may be an index or a part of the name: write "
                "`0: name` from 0 on, or a JSON list"
            )
    if all(map(_NOT_A_NAME.search, lines)):
        raise ValueError("it must have one bare name on each line, or be a JSON list")
    return lines


def _by_index(entries: list[tuple[int, Any]]) -> list[Any]:
    if sorted(index for index, _ in entries) != list(range(len(entries))):
        raise ValueError(f"its indices must run from 0 to {len(entries) - 1}, each once")
    return [entry for _, entry in sorted(entries, key=lambda pair: pair[0])]


def _checked(entries: Any, origin: str) -> Classes:
    ids = None
    listed = isinstance(entries, list) and entries
    if listed and all(isinstance(entry, list) and len(entry) == 2 for entry in entries):
        ids, entries = tuple(str(entry[0]) for entry in entries), [entry[1] for entry in entries]
    if not listed or not all(isinstance(name, str) and name.strip() for name in entries):
        raise PoluError(f"{origin} must give a list of names, none of them empty")
    return Classes(tuple(name.strip() for name in entries), ids)
