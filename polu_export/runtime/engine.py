"""An ONNX model on every core, in bounded memory."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from polu_export.arrays import Floats
from polu_export.errors import PoluError
from polu_export.runtime.session import CPU, Level, find_provider, open_session, usable_cores

_CHUNK_VALUES = 2 * 3 * 32 * 32  # Few enough that a chunk's activations stay in cache.
_DEVICE_CHUNK = 64


class Engine:
    """A `Runner` that many threads can call at once.

    onnxruntime's own threads gain little on element-wise operators, so a batch is cut into small
    chunks and each core runs whole chunks on a one-thread session.
    """

    def __init__(
        self, model: bytes, threads: int | None = None, provider: str = CPU, level: Level = "all"
    ) -> None:
        if threads is not None and threads < 1:
            raise PoluError(f"threads must be at least 1, not {threads}")
        self._model, self._provider, self._level = model, find_provider(provider), level
        self._threads = (threads or usable_cores()) if self._provider == CPU else 1
        self._sessions: dict[int, tuple[Any, str]] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(self._threads)

    def __call__(self, batch: Floats) -> Floats:
        if len(batch) == 1:
            return self._run(batch, self._threads)
        size = max(1, _CHUNK_VALUES // math.prod(batch.shape[1:]))
        if self._provider != CPU:
            size *= _DEVICE_CHUNK
        size = min(size, math.ceil(len(batch) / self._threads))
        chunks = (batch[start : start + size] for start in range(0, len(batch), size))
        each = map if self._threads == 1 else self._pool.map
        return np.concatenate(list(each(self._run, chunks)))

    def _run(self, batch: Floats, threads: int = 1) -> Floats:
        session, name = self._sessions.get(threads) or self._open(threads)
        logits: Floats = session.run(None, {name: batch})[0]
        return logits

    def _open(self, threads: int) -> tuple[Any, str]:
        with self._lock:
            if threads not in self._sessions:
                session = open_session(self._model, threads, self._provider, self._level)
                self._sessions[threads] = session, session.get_inputs()[0].name
            return self._sessions[threads]
