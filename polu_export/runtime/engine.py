"""An ONNX model on every core, in bounded memory."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from polu_export.errors import PoluError
from polu_export.runtime.session import CPU, Level, bare_runner, find_provider, usable_cores
from polu_export.util.arrays import Floats, Runner

_CHUNK_VALUES = 2 * 3 * 32 * 32  # Few enough that a chunk's float activations stay in cache.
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
        # Four times as many fit as bytes. A false match costs a little speed, and nothing else.
        in_bytes = self._provider == CPU and b"QLinearConv" in model
        self._chunk_values = _CHUNK_VALUES * (4 if in_bytes else 1)
        self._sessions: dict[int, Runner] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(self._threads)

    def __call__(self, batch: Floats) -> Floats:
        if len(batch) == 1:
            return self._run(batch, self._threads)
        size = max(1, self._chunk_values // math.prod(batch.shape[1:]))
        if self._provider != CPU:
            size *= _DEVICE_CHUNK
        size = min(size, math.ceil(len(batch) / self._threads))
        chunks = (batch[start : start + size] for start in range(0, len(batch), size))
        each = map if self._threads == 1 else self._pool.map
        return np.concatenate(list(each(self._run, chunks)))

    def _run(self, batch: Floats, threads: int = 1) -> Floats:
        if threads not in self._sessions:
            with self._lock:
                if threads not in self._sessions:
                    self._sessions[threads] = bare_runner(
                        self._model, threads, self._provider, self._level
                    )
        return self._sessions[threads](batch)
