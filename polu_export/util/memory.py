"""Keeping copies of a large model out of memory."""

import ctypes
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LARGE = 2**25  # bytes


@contextmanager
def spilled(content: bytes) -> Iterator[bytes | str]:
    """Small content itself, or the path of a file that holds it. Libraries copy bytes twice."""
    if len(content) < LARGE:
        yield content
        return
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(content)
        _return_freed_memory()
        yield str(path)
    _return_freed_memory()


def _return_freed_memory() -> None:
    """glibc keeps the holes that a freed model's tensors leave, and large blocks never fit them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
