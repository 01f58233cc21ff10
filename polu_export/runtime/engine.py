"""Any back end on every core, in bounded memory, and across `fork`."""

import ctypes
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Self, TypeVar

import numpy as np

from polu_export.errors import PoluError
from polu_export.package.artifacts import Artifact
from polu_export.runtime.backends import CPU, Backend, is_cpu
from polu_export.util.arrays import INPUT, OUTPUT, Array, Floats, Runner
from polu_export.util.machine import usable_cores
from polu_export.util.parallel import Pool, growing_chunks, in_order

T = TypeVar("T")
R = TypeVar("R")
_CIFAR_VALUES = 3 * 32 * 32
_DEVICE_CHUNKS = 64
_ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    """A `Runner` that many threads can call at once.

    A runtime's own threads gain little on small layers, so a batch is cut into chunks and each core
    runs whole chunks on a one-thread back end. With `own_threads`, chunks take turns instead.
    """

    def __init__(
        self,
        load: Callable[[int], Backend],
        threads: int | None = None,
        *,
        chunk: int = 2,
        own_threads: bool = False,
    ) -> None:
        if threads is not None and threads < 1:
            raise PoluError(f"threads must be at least 1, not {threads}")
        self.threads = threads or usable_cores()
        self._load: Callable[[int], Backend] | None = load
        self._chunk_values, self._own_threads = chunk * _CIFAR_VALUES, own_threads
        self._start()
        _ENGINES.add(self)

    def _start(self) -> None:
        self._backends: dict[int, Backend] = {}
        self._lock = threading.Lock()
        self._pool = Pool(self.threads)
        # OpenMP hangs in a forked child's first thread, so such a library gets a thread of its own.
        self._turns = Pool(1)

    def backend(self, threads: int) -> Backend:
        if threads not in self._backends:
            with self._lock:
                if self._load is None:
                    raise PoluError("the model has been closed")
                if threads not in self._backends:
                    self._backends[threads] = self._load(threads)
        return self._backends[threads]

    def __call__(self, batch: Array) -> Floats:
        if self._own_threads or self.threads == 1:
            return self._alone(batch)
        if len(batch) == 1:
            return self._run(batch, self.threads)
        self.backend(1)
        chunks = self._chunks(batch, math.ceil(len(batch) / self.threads))
        return np.concatenate(list(self._pool.map(self._run, chunks)))

    def stream(
        self, work: Callable[[list[T], Runner], R], items: Iterable[T], largest: int
    ) -> Iterator[R]:
        """`work` on each chunk of `items`, in order. It is given a runner for its own thread."""
        self.backend(self.threads if self._own_threads else 1)
        chunks = growing_chunks(items, largest, self.threads)
        return in_order(
            self._pool, lambda chunk: work(chunk, self._alone), chunks, 4 * self.threads
        )

    def _chunks(self, batch: Array, largest: int) -> list[Array]:
        size = min(largest, max(1, self._chunk_values // batch[0].size))
        return [batch[start : start + size] for start in range(0, len(batch), size)]

    def _alone(self, batch: Array) -> Floats:
        if len(batch) == 1 and not self._own_threads:
            return self._run(batch)
        chunks = self._chunks(batch, len(batch))
        if self._own_threads:
            self.backend(self.threads)
            return np.concatenate(
                [*self._turns.map(partial(self._run, threads=self.threads), chunks)]
            )
        return np.concatenate([self._run(chunk) for chunk in chunks])

    def _run(self, batch: Array, threads: int = 1) -> Floats:
        return self.backend(threads).run({INPUT: batch}, (OUTPUT,))[OUTPUT]

    def close(self) -> None:
        self._pool.shutdown()
        self._turns.shutdown()
        with self._lock:
            self._load, backends, self._backends = None, self._backends, {}
        for backend in backends.values():
            backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _restart_in_child(self) -> None:
        # The parent's threads are gone, and destroying a back end would wait for them for ever.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._backends))
        self._start()


class AnyBatch:
    """A function as a back end. If it takes one batch size, inputs are repeated to fill that."""

    def __init__(self, run: Callable[[Array], Array], size: int | None) -> None:
        self._run, self._size = run, size

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        x = inputs[INPUT]
        size = self._size or len(x)
        parts = (np.resize(x[i : i + size], (size, *x.shape[1:])) for i in range(0, len(x), size))
        return {OUTPUT: np.concatenate([self._run(part) for part in parts])[: len(x)]}

    def close(self) -> None:
        """It holds nothing but memory."""


def _after_fork() -> None:
    for engine in _ENGINES:
        engine._restart_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def find_backend(artifact: Artifact, advice: str = "choose with --file") -> ModuleType:
    try:
        return import_module(f"polu_export.runtime.backends.{artifact.format.backend}")
    except ModuleNotFoundError as error:
        missing = f"{artifact.name} needs {error.name}, which is not installed"
        raise PoluError(f"{missing}: {advice}") from None


def open_engine(
    artifact: Artifact, content: bytes, threads: int | None = None, provider: str = CPU
) -> Engine:
    module = find_backend(artifact)
    return Engine(
        lambda count: module.load(content, count, provider),
        threads,
        chunk=artifact.chunk * (1 if is_cpu(provider) else _DEVICE_CHUNKS),
        own_threads=getattr(module, "OWN_THREADS", False) or not is_cpu(provider),
    )
