"""Pictures that stand in two splits."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from polu_export.data.dataset import Dataset
from polu_export.data.images import Picture
from polu_export.errors import PoluError, warn
from polu_export.util.text import some

_MAX_BYTES = 2**31  # of each split, so that a large one costs seconds


def report_copies(held_out: Dataset, train: Dataset) -> None:
    """Says which held-out pictures are, byte for byte, training pictures too."""
    ours, theirs = _digests(held_out), _digests(train)
    known = {digest for digest, _ in theirs}
    if copies := [name for digest, name in ours if digest in known]:
        whole = len(ours) + len(theirs) == len(held_out) + len(train)
        warn(
            f"{'' if whole else 'At least '}{len(copies)} of the {len(held_out)} {held_out.split} "
            f"pictures are identical to training pictures, so they flatter a model: {some(copies)}."
        )


def _digests(dataset: Dataset) -> list[tuple[bytes, str]]:
    found, read = [], 0
    with suppress(PoluError):  # Whoever needs these pictures says what is wrong with them.
        for picture, name in dataset.items():
            if (read := read + len(content := _content(picture))) > _MAX_BYTES:
                break
            found.append((hashlib.sha256(content or name.encode(errors="replace")).digest(), name))
    return found


def _content(picture: Picture) -> bytes:
    if isinstance(picture, Path):
        with suppress(OSError):
            return picture.read_bytes()
    if isinstance(picture, np.ndarray):
        return picture.tobytes()
    return picture if isinstance(picture, bytes) else b""
