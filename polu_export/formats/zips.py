"""The zip container that all of torch's formats share."""

import io
import zipfile

from polu_export.errors import PoluError

MAX_FILE = 8 * 2**30  # The largest weights that ONNX holds, with optimiser state beside them.
# Operators of torch that touch files or the terminal.
SIDE_EFFECTS = frozenset({"from_file", "save", "_print"})
Notes = dict[str, bytes]  # what torch calls extra files
_NOTES = "extra/"


def entry_names(archive: zipfile.ZipFile) -> dict[str, str]:
    """Each entry's full name, by its name below the archive's one top folder."""
    if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE:
        raise PoluError("the archive unpacks to more than the limit of 8 GiB")
    return {name.partition("/")[2]: name for name in archive.namelist()}


def read_entries(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {short: archive.read(name) for short, name in entry_names(archive).items()}


def notes_of(entries: dict[str, bytes]) -> Notes:
    return {n.removeprefix(_NOTES): c for n, c in entries.items() if n.startswith(_NOTES)}


def pack(entries: dict[str, bytes], notes: Notes | None = None) -> io.BytesIO:
    """A new archive. torch is given only these, so that it reads exactly what we have vetted."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in (entries | {_NOTES + n: c for n, c in (notes or {}).items()}).items():
            archive.writestr(zipfile.ZipInfo(f"model/{name}"), content)
    buffer.seek(0)
    return buffer
