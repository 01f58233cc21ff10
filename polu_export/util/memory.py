"""Keeping copies of a large model, and its layers, out of memory."""

import ctypes
import platform
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from polu_export.util.arrays import Array

LARGE = 2**25  # bytes


@contextmanager
def spilled(content: bytes) -> Iterator[bytes | str]:
    """Small content itself, or the path of a file that holds it. Libraries copy bytes twice."""
    if len(content) < LARGE:
        yield content
        return
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(content)
        return_freed_memory()
        yield str(path)
    return_freed_memory()


class Shelf(Mapping[str, Array]):
    """Arrays in temporary files. Each takes memory only while it is in use."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._paths: dict[str, Path] = {}

    def update(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self._paths[name] = Path(self._folder.name, f"{len(self._paths)}.npy")
            np.save(self._paths[name], array)

    def __getitem__(self, name: str) -> Array:
        return np.asarray(np.load(self._paths[name], mmap_mode="c"))

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def close(self) -> None:
        self._folder.cleanup()


def return_freed_memory() -> None:
    """glibc keeps the holes that a freed model's tensors leave, and large blocks never fit them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
