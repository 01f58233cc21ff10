"""Telling what a file is from its content."""

import os
import zipfile
from pathlib import Path
from typing import Literal

from polu_export.errors import PoluError, explained
from polu_export.formats.zips import MAX_FILE, entry_names
from polu_export.frontend.hints import HUB

Kind = Literal["pickle", "safetensors", "torchscript", "pt2", "onnx", "hub"]
_ARCHIVES: dict[str, Kind] = {
    "archive_format": "pt2",
    "constants.pkl": "torchscript",
    "data.pkl": "pickle",
}


def identify(source: str | os.PathLike[str]) -> Kind:
    path = Path(source)
    if str(source).startswith(HUB) or (path / "config.json").is_file():
        return "hub"
    if not path.is_file():
        raise PoluError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    with explained(f"cannot read {path}"), path.open("rb") as file:
        head = file.read(256)
    if not head:
        raise PoluError(f"{path} is empty")
    if path.stat().st_size > MAX_FILE:
        raise PoluError(f"{path} is larger than the limit of 8 GiB")
    if head.startswith(b"version https://git-lfs"):
        raise PoluError(f"{path} is a Git LFS pointer, not the model: run `git lfs pull`")
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    if b"<html" in head.lower() or b"<!doctype html" in head.lower():
        raise PoluError(f"{path} is an HTML page, not a model: download the raw file")
    if head.startswith(b"PK"):
        return _archive_kind(path)
    if head.startswith(b"\x80"):
        return "pickle"
    if head.startswith(b"\x08"):
        return "onnx"
    raise PoluError(f"{path} is not a torch, safetensors or ONNX file")


def _archive_kind(path: Path) -> Kind:
    with explained(f"{path} is cut off or damaged"), zipfile.ZipFile(path) as archive:
        names = entry_names(archive)
    for marker, kind in _ARCHIVES.items():
        if marker in names:
            return kind
    raise PoluError(f"{path} is a zip archive, but not one that torch wrote")
