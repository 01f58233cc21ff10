"""The zip container that all of torch's formats share."""

import io
import zipfile
from pathlib import Path

from polu_export.errors import PoluError

MAX_FILE = 8 * 2**30  # The largest weights that ONNX holds, with optimiser state beside them.
# Operators of torch that touch files or the terminal.
SIDE_EFFECTS = frozenset({"from_file", "save", "_print"})


def entry_names(archive: zipfile.ZipFile) -> dict[str, str]:
    """Each entry's full name, by its name below the archive's one top folder."""
    if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE:
        raise PoluError("the archive unpacks to more than the limit of 8 GiB")
    return {name.partition("/")[2]: name for name in archive.namelist()}


def read_entries(source: Path | io.BytesIO) -> dict[str, bytes]:
    with zipfile.ZipFile(source) as archive:
        return {short: archive.read(name) for short, name in entry_names(archive).items()}


def pack(entries: dict[str, bytes]) -> io.BytesIO:
    """A new archive. torch is given only these, so that it reads exactly what we have vetted."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in entries.items():
            archive.writestr(zipfile.ZipInfo(f"model/{name}"), content)
    buffer.seek(0)
    return buffer
