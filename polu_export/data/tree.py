"""The files below a folder or inside a zip archive."""

import os
import zipfile
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from polu_export.data.images import SUFFIXES
from polu_export.errors import PoluError, explained, one_line, warn

_LEFT_BY_TOOLS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_MAX_ENTRY = 2**30
# A package that lies among the data holds this picture, beside this file.
EXAMPLE_PICTURE, EXAMPLE_INPUT = "example.png", "example.input.bin"


@dataclass(frozen=True)
class Tree:
    root: Path
    names: list[str]  # relative to the root, with `/` between their parts
    open: Callable[[str], Path | bytes]

    def read(self, name: str) -> bytes:
        found = self.open(name)
        return found if isinstance(found, bytes) else found.read_bytes()

    def ending(self, *suffixes: str) -> list[str]:
        return [name for name in self.names if name.lower().endswith(suffixes)]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _LEFT_BY_TOOLS


def _is_example(name: str, others: Container[str]) -> bool:
    return (
        name.endswith(EXAMPLE_PICTURE)
        and name.removesuffix(EXAMPLE_PICTURE) + EXAMPLE_INPUT in others
    )


def is_picture(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path | PoluError]:
    """Each file in a stable order, through links, and an error for each place that is shut."""
    try:
        real = folder.resolve()
        if real in above:  # A link back to a folder that is being walked.
            return
        with os.scandir(folder) as found:
            entries = [(e.is_dir(), e.name, e.is_file()) for e in found if not _is_hidden(e.name)]
    except OSError as error:
        yield PoluError(f"cannot read {folder}: {one_line(error)}")
        return
    names = {name for _, name, _ in entries}
    for is_folder, name, is_file in sorted(e for e in entries if not _is_example(e[1], names)):
        if is_folder:
            yield from walk(folder / name, above | {real})
        elif is_file:
            yield folder / name
        elif is_picture(name) or not (folder / name).exists():
            yield PoluError(f"cannot read {folder / name}: it is a broken link or no plain file")


def list_pictures(paths: Iterable[Path]) -> Iterator[tuple[Path, PoluError | None]]:
    """Each path, or each picture below it if it is a folder, with any reason that it is shut."""
    for path in paths:
        if not path.is_dir():
            yield path, None
            continue
        found = [p for p in walk(path) if isinstance(p, PoluError) or is_picture(p.name)]
        for item in found or [PoluError(f"{path} holds no pictures")]:
            yield (path, item) if isinstance(item, PoluError) else (item, None)


def find_pictures(folder: str | os.PathLike[str]) -> list[Path]:
    """The pictures that `predict` reads below `folder`. Raises if a part of it cannot be read."""
    found = list(list_pictures([Path(folder)]))
    if errors := [error for _, error in found if error]:
        raise errors[0]
    return [path for path, _ in found]


def open_folder(root: Path, skip_unreadable: bool = False) -> Tree:
    names, start = [], len(root.parts)
    for found in walk(root):
        if isinstance(found, PoluError):
            if not skip_unreadable:
                raise PoluError(f"{found} (--skip-unreadable leaves it out)")
            warn(f"Left out: {found}.")
            continue
        names.append("/".join(found.parts[start:]))
    return Tree(root, names, root.joinpath)


def open_zip(path: Path) -> Tree:
    """Read in place: nothing is extracted."""
    try:
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        raise PoluError(
            f"the names in {path} are not UTF-8: unpack it and pass its folder"
        ) from None
    entries = {
        name: entry
        for entry in archive.infolist()
        if not (name := entry.filename.replace("\\", "/").removeprefix("./")).endswith("/")
        and not any(map(_is_hidden, name.split("/")))
    }

    def read(name: str) -> bytes:
        with explained(f"cannot read {path / name}"):
            if entries[name].file_size > _MAX_ENTRY:
                raise ValueError("it unpacks to more than the limit of 1 GiB")
            return archive.read(entries[name])

    return Tree(path, sorted(name for name in entries if not _is_example(name, entries)), read)
