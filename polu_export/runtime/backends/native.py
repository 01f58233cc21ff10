"""Our own shared libraries. Loading one runs its code."""

import _ctypes
import ctypes
import itertools
import os
import re
import shutil
import sys
import tempfile
import weakref
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from polu_export.errors import PoluError, explained
from polu_export.package.targets import TARGETS, is_host
from polu_export.runtime.backends import require_cpu
from polu_export.runtime.backends.program import Calls, Program, require
from polu_export.util.arrays import Array

_COUNT = itertools.count(1)


def _from_memory(owner: object, content: bytes) -> ctypes.CDLL:
    """It stays loaded for as long as its owner lives."""
    libc = ctypes.CDLL(None)  # Not every build of Python has `os.memfd_create`.
    with os.fdopen(libc.memfd_create(b"", 1), "wb") as file:
        file.write(content)
        file.flush()
        # The loader takes a path that it knows for a library that it has, so each is spelled anew.
        detour = "".join({"0": "/", "1": "./"}[bit] for bit in f"{next(_COUNT):b}")
        library = ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
    weakref.finalize(owner, _ctypes.dlclose, library._handle).atexit = False
    return library


def _from_private_copy(owner: object, content: bytes, suffix: str) -> ctypes.CDLL:
    """The same, where a library must be a file. Windows cannot remove one that is loaded."""
    path = Path(tempfile.mkdtemp(), f"model{next(_COUNT)}{suffix}")
    loaded: list[ctypes.CDLL] = []

    def unload(process: int) -> None:
        if process == os.getpid():
            for library in loaded:
                library.polu_end()
                getattr(_ctypes, "FreeLibrary" if os.name == "nt" else "dlclose")(library._handle)
            shutil.rmtree(path.parent, ignore_errors=True)

    weakref.finalize(owner, unload, os.getpid())
    path.write_bytes(content)
    loaded.append(ctypes.CDLL(str(path)))
    return loaded[0]


class _Loaded:
    """Loaded from the very bytes that were verified, and not from a path that may have changed."""

    def __init__(self, content: bytes) -> None:
        target = next((t for t in TARGETS.values() if re.match(t.magic, content, re.S)), None)
        if not (target and is_host(target)):
            built_for = target.describe() if target else "an unknown machine"
            raise PoluError(f"the native library is for {built_for}, not for this machine")
        with explained("cannot load the native library"):
            if sys.platform == "linux":
                self._library = _from_memory(self, content)
            else:
                self._library = _from_private_copy(self, content, target.system.suffix)
        self.content = content
        for name in ("polu_error", "polu_description", "polu_instructions"):
            getattr(self._library, name).restype = ctypes.c_char_p
        require(self, "polu_run", 0, 0, 0, 1)

    def hold(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def address(self, held: Array) -> int:
        return held.ctypes.data

    def __call__(self, function: str, *arguments: int) -> int:
        # No function has more arguments than fit in registers or in slots of this size.
        return int(getattr(self._library, function)(*map(ctypes.c_size_t, arguments)))

    def text(self, function: str, *arguments: int) -> bytes:
        return bytes(getattr(self._library, function)(*arguments))


# An engine opens one back end for each number of threads, and they share the library.
_LOADED: "weakref.WeakValueDictionary[int, _Loaded]" = weakref.WeakValueDictionary()


class Library(Program):
    def __init__(self, content: bytes, threads: int, provider: str = "cpu") -> None:
        require_cpu(provider, "a native library")
        self._loaded = _LOADED[id(content)] = _LOADED.get(id(content)) or _Loaded(content)
        super().__init__(threads)

    def calls(self) -> AbstractContextManager[Calls]:
        return nullcontext(self._loaded)  # It stays loaded while a call holds it.

    def close(self) -> None:
        self.__dict__.pop("_loaded", None)


load = Library
