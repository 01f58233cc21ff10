"""Putting a package in place: whole or not at all, and never over a file that is not ours."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from polu_export.errors import PoluError, one_line
from polu_export.package.manifest import MANIFEST
from polu_export.package.read import open_package
from polu_export.util.files import scratch_name


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `destination` if the block ends well."""
    try:
        folder = destination.resolve()
        _foreign_files(folder)  # Refuse before the work, not after it.
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = scratch_name(folder)
        staging.mkdir()
        try:
            yield staging
            _publish(staging, folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise PoluError(f"cannot write {destination}: {one_line(error)}") from error


def _foreign_files(folder: Path) -> list[Path]:
    """What the user has added to our package. Any other content is a reason to refuse."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise PoluError(f"cannot write {folder}: it is a file, not a folder")
    if folder.is_mount() or Path.cwd().is_relative_to(folder):
        raise PoluError(
            f"cannot replace {folder}, a mount point or working folder: pass a new one in it"
        )
    entries = list(folder.iterdir())
    if not entries:
        return []
    try:
        package = open_package(folder)
        ours = [package.path(p.name) for p in entries if p.name in package.manifest.files]
    except PoluError as error:
        raise PoluError(f"will not overwrite files that we did not write ({error})") from None
    return [path for path in entries if path not in ours and path.name != MANIFEST]


def _publish(staging: Path, folder: Path) -> None:
    foreign = _foreign_files(folder)
    for path in foreign:
        if os.path.lexists(staging / path.name):
            raise PoluError(f"will not overwrite {path}, which we did not write")
    for path in staging.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    if not folder.exists():
        staging.rename(folder)
        return
    old = scratch_name(folder)
    ours = [path.name for path in folder.iterdir() if path not in foreign]
    shutil.copymode(folder, staging)
    try:
        folder.rename(old)
        staging.rename(folder)
    except BaseException:
        if old.exists() and not folder.exists():
            old.rename(folder)
        raise
    for path in old.iterdir():
        if path.name in ours:
            path.unlink()
        else:
            path.rename(folder / path.name)
    old.rmdir()
