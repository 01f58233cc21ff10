"""Our own shared libraries. Loading one runs its code."""

import ctypes
import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import msgspec
import numpy as np

from polu_export.errors import PoluError, explained
from polu_export.package.targets import TARGETS
from polu_export.runtime.backends import require_cpu
from polu_export.runtime.tracing import PROBES, Description, Probe
from polu_export.util.arrays import INPUT, OUTPUT, Array, Floats

_COUNT = itertools.count(1)


class _Loaded:
    """Loaded from the very bytes that were verified, and not from a path that may have changed."""

    def __init__(self, content: bytes) -> None:
        machines = {target.elf: target.machine for target in TARGETS.values()}
        built_for = machines.get(int.from_bytes(content[18:20], "little"), "an unknown CPU")
        if sys.platform != "linux" or built_for != os.uname().machine:
            raise PoluError(f"the native library is for Linux on {built_for}, not for this machine")
        # The loader takes a path that it knows for a library that it has, so each is spelled anew.
        detour = "".join({"0": "/", "1": "./"}[bit] for bit in f"{next(_COUNT):b}")
        with (
            explained("cannot load the native library"),
            os.fdopen(os.memfd_create(""), "wb") as file,
        ):
            file.write(content)
            file.flush()
            self.calls = ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
        unload = ctypes.CDLL(None).dlclose
        weakref.finalize(self, unload, ctypes.c_void_p(self.calls._handle)).atexit = False
        pointer, self.content = ctypes.c_void_p, content
        self.calls.polu_run.argtypes = [pointer, pointer, ctypes.c_size_t, ctypes.c_int]
        self.calls.polu_step.argtypes = [ctypes.c_int, *[pointer] * 4]
        self.calls.polu_prepare.argtypes = [pointer]
        for name in ("polu_error", "polu_description", "polu_instructions"):
            getattr(self.calls, name).restype = ctypes.c_char_p
        self.require(self.calls.polu_run(None, None, 0, 1))

    def require(self, code: int) -> None:
        if code:
            raise PoluError(f"the native library failed: {self.calls.polu_error(code).decode()}")


# An engine opens one back end for each number of threads, and they share the library.
_LOADED: "weakref.WeakValueDictionary[int, _Loaded]" = weakref.WeakValueDictionary()


class Library:
    def __init__(self, content: bytes, threads: int, provider: str = "cpu") -> None:
        require_cpu(provider, "a native library")
        self._loaded = _LOADED[id(content)] = _LOADED.get(id(content)) or _Loaded(content)
        self._threads, contract = threads, self.description.contract
        self._form = contract.file_shape, np.dtype(contract.dtype)

    @cached_property
    def description(self) -> Description:
        return msgspec.json.decode(self._loaded.calls.polu_description(), type=Description)

    @property
    def instructions(self) -> str:
        return str(self._loaded.calls.polu_instructions().decode())

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        return {OUTPUT: self(inputs[INPUT])}

    def __call__(self, batch: Array) -> Floats:
        loaded, x = self._loaded, self._checked(batch)  # It stays loaded while this call holds it.
        y = np.empty((len(x), *self.description.contract.output_shape), np.float32)
        loaded.require(loaded.calls.polu_run(x.ctypes.data, y.ctypes.data, len(x), self._threads))
        return y

    def _checked(self, batch: Array) -> Array:
        if (batch.shape[1:], batch.dtype) != self._form:
            raise PoluError(f"the native library takes {self._form[1]} {list(self._form[0])}")
        return np.ascontiguousarray(batch)

    def _stepper(self, x: Array) -> tuple[Callable[[int, Probe | None], None], Array]:
        """A function that runs one step for the first input, and the workspace that it uses."""
        raw, calls = np.zeros(self.description.workspace + 64, np.uint8), self._loaded.calls
        y = np.empty(self.description.contract.output_shape, np.float32)
        arrays = self._checked(x), y, raw[-raw.ctypes.data % 64 :]
        places = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]
        calls.polu_prepare(places[2])

        def step(index: int, probe: Probe | None) -> None:
            calls.polu_step(index, probe and (ctypes.c_uint32 * 4)(*probe), *places)

        return step, arrays[2]

    def trace(
        self, x: Array, names: Sequence[str], forced: float | None = None
    ) -> dict[str, Floats]:
        traced = {name: self.description.traced[name] for name in names if name != OUTPUT}
        found: dict[str, list[Floats]] = {name: [] for name in traced}
        given = forced and Probe(0, int(np.float32(forced).view(np.uint32)), early=1)
        shown: dict[int, list[str]] = {}
        for name, at in traced.items():
            for index in at.parts:
                shown.setdefault(index, []).append(name)
        for i in range(len(x)):
            step, workspace = self._stepper(x[i : i + 1])
            parts: dict[str, list[Array]] = {name: [] for name in traced}
            for index in range(max(shown, default=-1) + 1):
                for name in shown.get(index, ()):
                    step(index, given or PROBES[traced[name].mode])
                    parts[name].append(traced[name].read(workspace, index))
                step(index, None)
            for name, at in traced.items():
                found[name].append(at.joined(parts.pop(name)))
        return {n: self(x) if n == OUTPUT else np.concatenate(found[n]) for n in names}

    def profile(self, x: Array, repeats: int) -> Array:
        """The median seconds of each stage on one thread, for the first input."""
        step, moments = self._stepper(x)[0], np.empty((repeats, len(self.description.stages) + 1))
        for row in moments:
            row[0] = time.perf_counter()
            for index in range(len(row) - 1):
                step(index, None)
                row[index + 1] = time.perf_counter()
        seconds: Array = np.median(np.diff(moments), axis=0)
        return seconds

    def close(self) -> None:
        self.__dict__.pop("_loaded", None)


load = Library
