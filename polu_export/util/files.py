"""Writing files whole or not at all."""

import ctypes
import errno
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from polu_export.errors import PoluError, one_line

_MOUNTS = Path("/proc/self/mountinfo")
_AT_FDCWD = -100
_EXCHANGE = 2  # Linux's RENAME_EXCHANGE, and macOS's RENAME_SWAP


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "polu-export"


def scratch_name(path: Path) -> Path:
    """An unused hidden name beside `path`, so that a rename stays on one file system."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete."""
    scratch = scratch_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch wraps it.
        if not isinstance(cause, OSError):
            raise
        raise PoluError(f"cannot write {path}: {one_line(cause)}") from error


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def holds_a_mount(folder: Path) -> bool:
    """Whether anything is mounted at or below `folder`, which has no links in its path."""
    if not _MOUNTS.exists():
        return any(os.path.ismount(parent) for parent, _, _ in os.walk(folder))
    # Only this table shows a bind mount from the same file system. It spells spaces in octal.
    points = (line.split(b" ")[4] for line in _MOUNTS.read_bytes().split(b"\n") if line)
    spelled = (re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), p) for p in points)
    return any(Path(os.fsdecode(point)).is_relative_to(folder) for point in spelled)


def exchange(one: Path, other: Path) -> bool:
    """Swap two paths in one step. False if the system or the file system cannot."""
    if os.name != "posix":
        return False
    libc, paths = ctypes.CDLL(None, use_errno=True), (os.fsencode(one), os.fsencode(other))
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(*paths, _EXCHANGE)
    else:
        return False
    code = ctypes.get_errno()
    if failed and code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):
        raise OSError(code, os.strerror(code))
    return not failed
