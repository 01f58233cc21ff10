"""Streams of work on a pool of threads, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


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
