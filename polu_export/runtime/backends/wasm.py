"""Our own WebAssembly modules, on wasmtime."""

import ctypes
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import wasmtime

from polu_export.errors import PoluError, explained
from polu_export.runtime.backends import require_cpu
from polu_export.runtime.backends.program import Calls, Program
from polu_export.util.arrays import Array

_ADDRESSES = 2**32  # wasmtime reserves them all, so an instance's memory never moves.


class _Compiled:
    def __init__(self, content: bytes) -> None:
        settings = wasmtime.Config()
        settings.parallel_compilation = False  # Its threads would be missing in a forked child.
        self.engine, self.content = wasmtime.Engine(settings), content
        with explained("cannot load the WebAssembly module"):
            self.module = wasmtime.Module(self.engine, content)
        self.idle: deque[_Instance] = deque()


class _Instance:
    def __init__(self, compiled: _Compiled) -> None:
        store = wasmtime.Store(compiled.engine)
        exports: Any = wasmtime.Instance(store, compiled.module, []).exports(store)
        self._store, self._exports = store, exports
        self._base = ctypes.addressof(exports["memory"].data_ptr(store).contents)
        if not self("start"):
            raise PoluError("the WebAssembly module is out of memory")

    def hold(self, array: Array) -> Array:
        start = self("take_memory", array.nbytes) if array.nbytes < _ADDRESSES // 2 else 0
        if not start:
            raise PoluError("the WebAssembly module is out of memory")
        room: Array = np.ndarray(array.shape, array.dtype, self._bytes(start, array.nbytes))
        room[...] = array
        return room

    def address(self, held: Array) -> int:
        return held.ctypes.data - self._base

    def __call__(self, function: str, *arguments: int) -> int:
        return int(self._exports[function](self._store, *arguments) or 0) % _ADDRESSES

    def text(self, function: str, *arguments: int) -> bytes:
        return bytes(self._bytes(self(function, *arguments)).value)

    def _bytes(self, start: int, count: int | None = None) -> Any:
        """By default, all up to the memory's end. The module is not trusted with `start`."""
        left = self._exports["memory"].data_len(self._store) - start
        if not 0 <= (count := left if count is None else count) <= left:
            raise PoluError("the WebAssembly module gave an address outside its memory")
        return (ctypes.c_char * count).from_address(self._base + start)


_COMPILED: "weakref.WeakValueDictionary[int, _Compiled]" = weakref.WeakValueDictionary()


class Module(Program):
    """An instance has one thread, so each concurrent call takes its own."""

    def __init__(self, content: bytes, threads: int, provider: str = "cpu") -> None:
        require_cpu(provider, "a WebAssembly module")
        self._compiled = _COMPILED[id(content)] = _COMPILED.get(id(content)) or _Compiled(content)
        super().__init__(1)

    @contextmanager
    def calls(self) -> Iterator[Calls]:
        compiled = self._compiled
        try:
            instance = compiled.idle.pop()
        except IndexError:
            instance = _Instance(compiled)
        mark = instance("take_memory", 0)
        yield instance  # After an error, it is dropped.
        instance("give_back", mark)
        compiled.idle.append(instance)

    def close(self) -> None:
        self.__dict__.pop("_compiled", None)


load = Module
