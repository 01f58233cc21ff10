"""Streams of work on a pool of threads, in order and in bounded memory."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_Tasks = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
_POOLS: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Pool(Executor):
    """Python's own pools stop with the main thread. This one lasts until every thread has ended."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._tasks: _Tasks = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._stop = weakref.finalize(self, self._tasks.put, None)
        self._stop.atexit = False
        _POOLS.add(self)

    def submit(self, work: Callable[..., R], /, *arguments: Any, **keywords: Any) -> Future[R]:
        future: Future[R] = Future()
        with self._lock:
            if not self._stop.alive:
                raise RuntimeError("the pool has been shut down")
            if len(self._threads) < self._size:
                thread = threading.Thread(target=_serve, args=(self._tasks,), daemon=True)
                thread.start()
                self._threads.append(thread)
            self._tasks.put((future, partial(work, *arguments, **keywords)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            if self._stop.detach():
                self._tasks.put(None)
        for thread in self._threads:
            thread.join()


def _serve(tasks: _Tasks) -> None:
    while task := tasks.get():
        _complete(*task)
        del task  # It may hold the pool's owner.
    tasks.put(None)


def _complete(future: Future[R], work: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


@atexit.register
def _end_pools() -> None:
    """So that no thread is cut off inside a library."""
    for pool in list(_POOLS):
        pool.shutdown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOLS.clear)  # Their threads are gone.


def in_order(pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Like `pool.map`, but never more than `ahead` items ahead of the caller."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            while pending and (len(pending) > ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def growing_chunks(items: Iterable[T], largest: int, threads: int) -> Iterator[list[T]]:
    """Single items at first, so that a few slow ones still reach every thread."""
    remaining, done = iter(items), 0
    while chunk := list(islice(remaining, min(largest, 1 + done // (4 * threads)))):
        yield chunk
        done += len(chunk)
