"""The official CIFAR-10 and CIFAR-100 archives: python or binary, packed or unpacked."""

import hashlib
import io
import pickle
import re
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from polu_export.data.dataset import Dataset, Item, Part, Parts, Rows, number
from polu_export.data.transform import Pixels
from polu_export.errors import PoluError

MAX_UNPACKED = 2**30  # The real archives unpack to under 200 MB.
# Of CIFAR-10's class names and of CIFAR-100's, with `crab` and with Hugging Face's `cra`.
_CLASS_DIGESTS = ("66c673d653014822", "77827c4c023a75b4", "6a7b571b8e640a21")
_IMAGE = 3072
_BATCHES = {"train": r"(data_batch_\d|train)(\.bin)?", "test": r"(test_batch|test)(\.bin)?"}
_NAMES = r"batches\.meta(\.txt)?|meta|fine_label_names\.txt"


class _Inert:
    """Stands in for NumPy's classes: it keeps what the pickle says and does nothing with it."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """Builds lists, dicts and bytes. Nothing that the file names is ever imported."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # Bytes, as Python 3 writes them for Python 2.
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"its pickle asks to run {module}.{name}, which we refuse")


def is_cifar(classes: Iterable[str]) -> bool:
    """Whether these are the classes of CIFAR-10 or CIFAR-100, in any copy."""
    return hashlib.sha256(" ".join(sorted(classes)).encode()).hexdigest()[:16] in _CLASS_DIGESTS


def find_batches(folder: Path) -> Path | None:
    """The folder of unpacked batches: `folder` itself or one directly in it."""
    found = [
        candidate
        for candidate in [folder, *sorted(folder.glob("cifar-10*"))]
        if candidate.is_dir()
        and any(
            re.fullmatch("|".join(_BATCHES.values()), path.name)
            and path.is_file()
            and (path.name not in _BATCHES or path.stat().st_size > _IMAGE)  # No note named `test`.
            for path in candidate.iterdir()
        )
    ]
    if len(found) > 1:
        raise PoluError(f"{folder} holds both {found[0].name} and {found[1].name}: pass one")
    return found[0] if found else None


def read_cifar(path: Path) -> Parts:
    files = dict(_contents(path, "|".join([*_BATCHES.values(), _NAMES])))
    names = [_class_names(name, files[name]) for name in files if re.fullmatch(_NAMES, name)]
    parts: Parts = {}
    for split, pattern in _BATCHES.items():
        if batches := {name: files[name] for name in sorted(files) if re.fullmatch(pattern, name)}:
            dataset = _read_split(batches, names[0] if names else None)
            parts[split] = Part(len(dataset), partial(replace, dataset))
    if not parts:
        raise PoluError(f"{path} holds no CIFAR batches: unpack it, or pass a zip archive")
    return parts


def _read_split(batches: dict[str, bytes], names: tuple[str, ...] | None) -> Dataset:
    parts = [_batch(name, content) for name, content in batches.items()]
    pixels = np.concatenate([part[0] for part in parts]).reshape(-1, 3, 32, 32)
    labels = np.concatenate([part[1] for part in parts]).astype(np.int64)
    if len(labels) != len(pixels) or labels.min() < 0 or (names and labels.max() >= len(names)):
        raise ValueError("its labels do not match its images and class names")

    def fetch(rows: Rows) -> Iterator[Item]:
        return ((pixels[row].transpose(1, 2, 0), f"image {row}") for row in rows)

    named = (labels, names) if names else number(labels.astype(str).tolist())
    return Dataset(np.arange(len(pixels)), fetch, *named)


def _contents(path: Path, pattern: str) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        files = (file for file in path.iterdir() if re.fullmatch(pattern, file.name))
        yield from ((file.name, file.read_bytes()) for file in files)
        return
    with tarfile.open(path) as archive:  # Read in memory: nothing is extracted.
        for member in archive:
            if member.offset_data + member.size > MAX_UNPACKED:
                raise PoluError(f"{path} unpacks to more than 1 GiB, so it is not CIFAR")
            name = PurePosixPath(member.name).name
            if member.isfile() and re.fullmatch(pattern, name):
                file = archive.extractfile(member)
                assert file is not None
                yield name, file.read()


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(content: bytes) -> dict[str, Any]:
    fields = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    return {_text(key): value for key, value in fields.items()}


def _class_names(name: str, content: bytes) -> tuple[str, ...]:
    if name.endswith(".txt"):
        return tuple(content.decode("utf-8-sig").split())
    fields = _unpickle(content)
    return tuple(map(_text, fields.get("fine_label_names") or fields["label_names"]))


def _batch(name: str, content: bytes) -> tuple[Pixels, np.ndarray]:
    if not name.endswith(".bin"):
        fields = _unpickle(content)
        pixels = np.frombuffer(fields["data"].state[-1], np.uint8)
        return pixels, np.array(fields.get("fine_labels") or fields["labels"])
    header = 1 if "batch" in name else 2  # CIFAR-100 has a coarse label before the fine one.
    if len(content) % (header + _IMAGE):
        raise ValueError(f"{name} is cut off")
    records = np.frombuffer(content, np.uint8).reshape(-1, header + _IMAGE)
    return records[:, header:], records[:, header - 1]
