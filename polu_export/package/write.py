"""Putting a package in place: whole or not at all, and never over a file that is not ours.

The new package is built beside the old one and is given links to the user's own files. The two
folders then change places in one step. Where the file system cannot do that, the new files are
moved in one by one, and whoever finds that work begun finishes it.
"""

import glob
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from polu_export.errors import PoluError, one_line
from polu_export.package.manifest import MANIFEST
from polu_export.package.read import open_package
from polu_export.util.files import exchange, holds_a_mount, scratch_name

_NEW, _MOVING, _LOCK = "next", "moving", "lock"


@contextmanager
def staged(destination: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield an empty folder that becomes `destination` if the block ends well.

    `inputs` are files that the export reads, and so must not replace.
    """
    try:
        folder = destination.resolve()
        folder.parent.mkdir(parents=True, exist_ok=True)
        _sweep(folder)
        ours = _our_files(folder)  # Refuse before the work, not after it.
        for path in inputs:
            if path.resolve() in (folder / name for name in ours):
                raise PoluError(
                    f"will not replace {path}, which this export reads: pass another -o"
                )
        scratch = scratch_name(folder)
        scratch.mkdir()
        try:
            with FileLock(scratch / _LOCK):
                (scratch / _NEW).mkdir()
                yield scratch / _NEW
                _publish(scratch, folder)
        finally:
            _discard(scratch, folder)
    except OSError as error:
        raise PoluError(f"cannot write {destination}: {one_line(error)}") from error


def _sweep(folder: Path) -> None:
    """Clear away what killed exports left. A living one holds its lock."""
    for scratch in folder.parent.glob(f".{glob.escape(folder.name)}.{'[0-9a-f]' * 8}.tmp"):
        # Until it holds one of these, its owner may be about to take the lock.
        if (scratch / _NEW).exists() or (scratch / _MOVING).exists():
            with suppress(Timeout, OSError), FileLock(scratch / _LOCK, timeout=0):
                _discard(scratch, folder)


def _discard(scratch: Path, folder: Path) -> None:
    with suppress(OSError, PoluError):
        _move_in(scratch / _MOVING, folder)
        shutil.rmtree(scratch, ignore_errors=True)


def _move_in(new: Path, folder: Path) -> None:
    """The manifest goes last, so this can be begun again at any point."""
    if not (new / MANIFEST).exists():
        return
    kept = open_package(new).manifest.files
    before = open_package(folder).manifest.files if (folder / MANIFEST).exists() else {}
    for name in before.keys() - kept:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:  # Triton fails on a model's empty folder.
            with suppress(OSError):
                (folder / parent).rmdir()
    for name in [*kept, MANIFEST]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # It has been moved already.
            (new / name).replace(folder / name)


def listed_files(folder: Path) -> set[str]:
    """Of the package that is there, if there is one."""
    with suppress(PoluError):
        return set(open_package(folder).manifest.files)
    return set()


def _our_files(folder: Path) -> set[str]:
    """The files of the package that is there. Any other content is a reason to refuse."""
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise PoluError(f"cannot write {folder}: it is a file, not a folder")
    if Path.cwd().is_relative_to(folder) or holds_a_mount(folder):
        raise PoluError(
            f"cannot replace {folder}, which is or holds a mount point or the working folder: "
            "pass a new folder in it"
        )
    if not os.access(folder, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise PoluError(f"cannot write {folder}: it is write-protected")
    if not any(folder.iterdir()):
        return set()
    try:
        package = open_package(folder)
        ours = {name for name in package.manifest.files if os.path.lexists(folder / name)}
        for name in ours:
            package.verify(name)
    except PoluError as error:
        raise PoluError(f"will not overwrite files that we did not write ({error})") from None
    return ours | {MANIFEST}


def _foreign(folder: Path, ours: set[str], below: str = "") -> Iterator[str]:
    """What the user has added, each as high up as it goes."""
    for path in sorted((folder / below).iterdir()):
        name = below + path.name
        if not path.is_symlink() and any(own.startswith(f"{name}/") for own in ours):
            yield from _foreign(folder, ours, f"{name}/")
        elif name not in ours:
            yield name


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):  # Some file systems have no hard links.
        shutil.copy2(source, target, follow_symlinks=False)


def _publish(scratch: Path, folder: Path) -> None:
    new, ours = scratch / _NEW, _our_files(folder)
    for path in filter(Path.is_file, new.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    if not folder.exists():
        new.rename(folder)
        return
    for name in _foreign(folder, ours):
        source, target = folder / name, new / name
        if os.path.lexists(target):
            raise PoluError(f"will not overwrite {source}, which we did not write")
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, target, symlinks=True, copy_function=_link)
        else:
            _link(source, target)
    shutil.copymode(folder, new)
    if not exchange(new, folder):  # overlayfs cannot even rename a folder of a lower layer.
        _move_in(new.rename(scratch / _MOVING), folder)
        return
    # The originals take the place of their links, with whatever was written to them meanwhile.
    old = new
    with suppress(OSError):
        for name in _foreign(old, ours):
            if not os.path.lexists(folder / name):
                (old / name).rename(folder / name)
            else:
                exchange(old / name, folder / name)
