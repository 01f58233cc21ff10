"""Settings of the whole process. The library never changes these, and the command line may."""

import ctypes
import io
import logging
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from polu_cli.output import warn
from polu_export.errors import PoluWarning


@contextmanager
def quiet() -> Iterator[None]:
    """Silence other libraries' warnings and logs. What matters in them is what the gate tests."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("default", module="polu_export")
            warnings.filterwarnings("ignore", category=FutureWarning)
            warnings.filterwarnings("ignore", category=DeprecationWarning)
            warnings.filterwarnings("default", category=PoluWarning)
            print_notes(warn)
            yield
    finally:
        logging.disable(before)


def print_notes(show: Callable[[str], None]) -> None:
    """Our warnings as plain lines, until `quiet` ends."""
    warnings.showwarning = lambda message, *_, **__: show(str(message))


def take_over() -> None:
    for stream in (sys.stdout, sys.stderr):  # A console may lack a class name's characters.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors then fault in faster.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def limit_torch(threads: int | None) -> None:
    """torch reads this when it is imported, and knows nothing of a container's quota."""
    from polu_export.util.machine import usable_cores

    if "torch" not in sys.modules and (threads or usable_cores() < (os.cpu_count() or 1)):
        os.environ["OMP_NUM_THREADS"] = str(threads or usable_cores())


def keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor, and every training step faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, most = -1, -4, 2**31 - 1
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, most)
        os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(most))  # for workers
