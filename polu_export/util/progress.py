"""Progress bars on standard error, drawn only on a terminal. A log can be given lines instead."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LOG: ContextVar[Callable[[str], None] | None] = ContextVar("log", default=None)


@contextmanager
def logged(log: Callable[[str], None]) -> Iterator[None]:
    """Without a terminal, `log` is given the label of each stage as it begins."""
    token = _LOG.set(log)
    try:
        yield
    finally:
        _LOG.reset(token)


@contextmanager
def progress(
    label: str, total: int | None = None, done: int = 0, shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. With no total, the bar only shows life."""
    # The bars of worker processes would overwrite each other.
    if not shown or not sys.stderr.isatty() or multiprocessing.parent_process():
        if shown and (log := _LOG.get()):
            log(label)
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(
        console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task(escape(label), total=total, completed=done)
        yield lambda amount: bar.advance(task, amount)
