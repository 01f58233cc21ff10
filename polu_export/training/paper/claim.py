"""One folder holds one setting on one set of data, so that its tables never mix two."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from polu_export.data.open import open_dataset
from polu_export.data.transform import Transform
from polu_export.errors import PoluError, explained
from polu_export.util.files import write_text

EDITION = 2  # of the recipes. It is raised when a name comes to mean other settings.
_SETUP, _DATA = "comparison.json", "data.json"


def claim(folder: Path, options: dict[str, Any], data: Mapping[str, str]) -> None:
    """Record the options and the data, or refuse if the folder began with others."""
    setup, record = folder / _SETUP, folder / _DATA
    options = options | {"edition": EDITION}
    with explained(f"cannot use {folder}"):
        if setup.exists():
            began = msgspec.json.decode(setup.read_bytes())
            if began.get("edition") != EDITION:
                raise PoluError(f"{folder} began with another release's recipes: pass another -o")
            if began != options:
                raise PoluError(f"{folder} began with {began}: pass the same flags, or another -o")
        elif folder.exists() and any(folder.iterdir()):
            raise PoluError(f"{folder} is not empty and holds no comparison: pass another -o")
        content = record.read_bytes() if record.exists() else b"{}"
        known = msgspec.json.decode(content, type=dict[str, str])
    for name, source in data.items():
        found = _fingerprint(source)
        if known.setdefault(name, found) != found:
            raise PoluError(f"{folder} began with other {name} data than {source}: pass another -o")
    write_text(setup, msgspec.json.encode(options).decode())
    write_text(record, msgspec.json.encode(known).decode())


def _fingerprint(source: str) -> str:
    """Of every label and a few images of each split. Not of the path: the data may move."""
    digest = hashlib.sha256()
    for dataset in (open_dataset(source, "train"), open_dataset(source, "test")):
        for array in (
            dataset.labels,
            *dataset.sample(16).batches(Transform.of((32, 32), stretch=True)),
        ):
            digest.update(b"" if array is None else array.tobytes())
    return digest.hexdigest()
