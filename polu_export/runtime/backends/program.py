"""What a native library and a WebAssembly module have in common: the interface in `model.h`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Protocol

import msgspec
import numpy as np

from polu_export.errors import PoluError
from polu_export.runtime.tracing import PROBES, Description, Probe
from polu_export.util.arrays import INPUT, OUTPUT, Array, Floats


class Calls(Protocol):
    def hold(self, array: Array) -> Array:
        """The same values, in one piece of memory that the program can reach."""

    def address(self, held: Array) -> int: ...

    def __call__(self, function: str, *arguments: int) -> int: ...

    def text(self, function: str, *arguments: int) -> bytes:
        """The string that a function returns."""


def require(calls: Calls, function: str, *arguments: int | Array) -> None:
    """An array is passed by its address, and must be held."""
    if code := calls(function, *(x if isinstance(x, int) else calls.address(x) for x in arguments)):
        raise PoluError(f"the compiled model failed: {calls.text('polu_error', code).decode()}")


class Program(ABC):
    def __init__(self, threads: int) -> None:
        self._threads, contract = threads, self.description.contract
        self._form = contract.file_shape, np.dtype(contract.dtype)

    @abstractmethod
    def calls(self) -> AbstractContextManager[Calls]:
        """For one thread. What they hold lasts until the context ends."""

    @cached_property
    def description(self) -> Description:
        with self.calls() as calls:
            return msgspec.json.decode(calls.text("polu_description"), type=Description)

    @property
    def instructions(self) -> str:
        with self.calls() as calls:
            return calls.text("polu_instructions").decode()

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        return {OUTPUT: self(inputs[INPUT])}

    def __call__(self, batch: Array) -> Floats:
        shape = len(batch), *self.description.contract.output_shape
        with self.calls() as calls:
            x, y = calls.hold(self._checked(batch)), calls.hold(np.empty(shape, np.float32))
            require(calls, "polu_run", x, y, len(x), self._threads)
            return y.copy()

    def preprocess(self, picture: Array) -> Array:
        return self._from_picture("polu_preprocess", picture, np.empty(*self._form))

    def classify(self, picture: Array) -> Floats:
        contract = self.description.contract
        shape = contract.output_shape if contract.task == "features" else contract.class_count
        return self._from_picture("polu_classify", picture, np.empty(shape, "f"), self._threads)

    def _from_picture(self, function: str, picture: Array, result: Array, *more: int) -> Array:
        height, width, _ = picture.shape
        with self.calls() as calls:
            result = calls.hold(result)
            require(calls, function, calls.hold(picture), width, height, 3 * width, result, *more)
            return result.copy()

    def _checked(self, batch: Array) -> Array:
        if (batch.shape[1:], batch.dtype) != self._form:
            raise PoluError(f"the compiled model takes {self._form[1]} {list(self._form[0])}")
        return batch

    def _stepper(self, calls: Calls, x: Array) -> tuple[Callable[[int, Probe | None], None], Array]:
        """A function that runs one step for the first input, and the workspace that it uses."""
        raw = calls.hold(np.zeros(self.description.workspace + 64, np.uint8))
        y = calls.hold(np.empty(self.description.contract.output_shape, np.float32))
        arrays = calls.hold(self._checked(x)), y, raw[-raw.ctypes.data % 64 :]
        room = calls.hold(np.array(Probe(), np.uint32))
        given, places = calls.address(room), [*map(calls.address, arrays)]
        calls("polu_prepare", places[2])

        # The default keeps the arrays alive for as long as their addresses are used.
        def step(index: int, probe: Probe | None, _: object = arrays) -> None:
            if probe:
                room[:] = probe
            calls("polu_step", index, given if probe else 0, *places)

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
            parts: dict[str, list[Array]] = {name: [] for name in traced}
            with self.calls() as calls:
                step, workspace = self._stepper(calls, x[i : i + 1])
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
        moments = np.empty((repeats, len(self.description.stages) + 1))
        with self.calls() as calls:
            step = self._stepper(calls, x)[0]
            for row in moments:
                row[0] = time.perf_counter()
                for index in range(len(row) - 1):
                    step(index, None)
                    row[index + 1] = time.perf_counter()
        seconds: Array = np.median(np.diff(moments), axis=0)
        return seconds
