"""Our own shared libraries. Loading one runs its code."""

import ctypes
import itertools
import os
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np

from polu_export.errors import PoluError, explained
from polu_export.graph.layers import Layer
from polu_export.package.contract import Contract
from polu_export.runtime.backends import DESCRIPTION, PROBE, require_cpu
from polu_export.util.arrays import INPUT, OUTPUT, Array, Floats

# What a step leaves in its result: what it always does, or the input or the output of its PoLU.
Mode = Literal["run", "before", "after"]
_ALL, _FINITE = 0xFFFFFFFF, 0x7F7FFFFF
_PROBES = {"run": (_ALL, 0, _FINITE, 0), "before": (_ALL, 0, 0, 1), "after": (_ALL, 0, _FINITE, 1)}
_COUNT = itertools.count(1)
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


class Traced(msgspec.Struct, frozen=True, array_like=True):
    """Where a layer lies in the workspace after a step."""

    step: int
    mode: Mode
    rank: int
    offset: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    dtype: str
    scale: float | tuple[float, ...]  # for all channels, or for each
    zero: int


class Stage(msgspec.Struct, frozen=True, array_like=True):
    name: str
    core: str
    dtype: str
    multiplications: int


class Description(msgspec.Struct, frozen=True):
    contract: Contract
    layers: list[Layer]
    traced: dict[str, Traced]
    probed: dict[str, str]  # each PoLU's output, and the layer that feeds it
    stages: list[Stage]
    workspace: int  # bytes


class _Loaded:
    """Loaded from the very bytes that were verified, and not from a path that may have changed."""

    def __init__(self, content: bytes) -> None:
        built_for = _ELF_MACHINES.get(int.from_bytes(content[18:20], "little"), "an unknown CPU")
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
        loaded = self._loaded  # It cannot be unloaded while this call holds it.
        if DESCRIPTION in outputs:
            return {DESCRIPTION: np.frombuffer(loaded.calls.polu_description(), np.uint8)}
        x = np.ascontiguousarray(inputs[INPUT])
        if (x.shape[1:], x.dtype) != self._form:
            raise PoluError(f"the native library takes {self._form[1]} {list(self._form[0])}")
        y = np.empty((len(x), *self.description.contract.output_shape), np.float32)
        if OUTPUT in outputs:
            loaded.require(
                loaded.calls.polu_run(x.ctypes.data, y.ctypes.data, len(x), self._threads)
            )
        found: dict[str, Array] = {OUTPUT: y}
        if names := [name for name in outputs if name != OUTPUT]:
            rows = [self._trace(one, names, inputs.get(PROBE)) for one in x]
            found |= {name: np.stack([row[name] for row in rows]) for name in names}
        return {name: found[name] for name in outputs}

    def __call__(self, batch: Array) -> Floats:
        return self.run({INPUT: batch}, (OUTPUT,))[OUTPUT]

    def _workspace(self) -> tuple[Array, Floats]:
        raw = np.zeros(self.description.workspace + 64, np.uint8)
        space = raw[-raw.ctypes.data % 64 :]
        self._loaded.calls.polu_prepare(space.ctypes.data)
        return space, np.empty(self.description.contract.output_shape, np.float32)

    def _trace(self, x: Array, names: Sequence[str], probe: Array | None) -> dict[str, Floats]:
        """With `probe`, each named PoLU is given that value in place of its input."""
        (space, y), found = self._workspace(), {}
        places, step = [a.ctypes.data for a in (x, y, space)], self._loaded.calls.polu_step
        for index in range(max(self.description.traced[name].step for name in names) + 1):
            for name in names:
                if (at := self.description.traced[name]).step != index:
                    continue
                forced = probe is not None and (0, int(probe.view(np.uint32)), _FINITE, 1)
                step(index, (ctypes.c_uint32 * 4)(*forced or _PROBES[at.mode]), *places)
                strides = [stride * np.dtype(at.dtype).itemsize for stride in at.strides]
                codes = np.ndarray(at.shape, at.dtype, space, at.offset, strides)
                dims = (at.shape[0], *at.shape[1:][4 - at.rank :])
                scale = np.reshape(at.scale, (-1, 1, 1)).astype(np.float32)
                found[name] = ((codes.astype(np.float32) - at.zero) * scale).reshape(dims)
            step(index, None, *places)
        return found

    def profile(self, x: Array, repeats: int) -> Array:
        """The median seconds of each stage on one thread, for one input."""
        (space, y), x = (
            self._workspace(),
            np.ascontiguousarray(x, self._form[1]).reshape(self._form[0]),
        )
        places, step = [a.ctypes.data for a in (x, y, space)], self._loaded.calls.polu_step
        moments = np.empty((repeats, len(self.description.stages) + 1))
        for row in moments:
            row[0] = time.perf_counter()
            for index in range(len(row) - 1):
                step(index, None, *places)
                row[index + 1] = time.perf_counter()
        seconds: Array = np.median(np.diff(moments), axis=0)
        return seconds

    def close(self) -> None:
        self.__dict__.pop("_loaded", None)


load = Library
