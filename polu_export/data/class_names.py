"""The value of `--classes`."""

import json
import os
from pathlib import Path

from polu_export.errors import PoluError, explained


def read_class_names(value: str) -> tuple[str, ...]:
    """Names with commas between them, or a file: one name per line, or a JSON list."""
    path = Path(value)
    if not os.path.isfile(value):  # noqa: PTH113 (Path raises on a list too long for a file name)
        if "," not in value:
            raise PoluError(
                f"--classes {value} is neither a file nor names with commas between them"
            )
        names = value.split(",")
    else:
        with explained(f"cannot read {path}"):
            text = path.read_text("utf-8-sig")
            is_json = path.suffix.lower() == ".json"
            names = json.loads(text) if is_json else [n for n in text.splitlines() if n.strip()]
    listed = isinstance(names, list) and names
    if not listed or not all(isinstance(name, str) and name.strip() for name in names):
        raise PoluError(f"--classes {value} must give a list of names, none of them empty")
    return tuple(name.strip() for name in names)
