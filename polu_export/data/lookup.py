"""Finding the picture that a table's cell names."""

import posixpath
import unicodedata
from collections.abc import Iterable, Sequence

from polu_export.data.splits import split_of


class Lookup:
    """A cell may be a path from the table's folder or from above it, or the end of a path.

    It may leave out the suffix.
    """

    def __init__(self, pictures: Iterable[str]) -> None:
        self._whole: dict[str, list[str]] = {}
        self._endings: dict[str, list[str]] = {}
        for name in pictures:
            for spelling in (path := _plain(name), path.rpartition(".")[0]):
                self._whole.setdefault(spelling, []).append(name)
                for ending in _endings(spelling):
                    self._endings.setdefault(ending, []).append(name)

    def matches(self, cell: str, table: str) -> list[str]:
        path, home = _plain(cell), _plain(posixpath.dirname(table))
        found = self._whole.get(_plain(f"{home}/{path}")) or self._whole.get(path)
        if found or not cell or (path.startswith("../") and not home):
            return found or []
        longer = (
            self._whole.get(_plain(f"{top}/{end}"))
            for end in _endings(path)[1:]
            for top in (".", home)
        )
        return self._endings.get(path) or next(filter(None, longer), [])

    def find(self, cell: str, table: str, row: Sequence[str]) -> str | None:
        """Among pictures of one name, the table's name or the row's other cells pick the folder."""
        found = self.matches(cell, table)
        if len(found) > 1 and (split := split_of(table)):
            found = [n for n in found if split_of(posixpath.dirname(n)) == split] or found
        if len(found) > 1:
            shared = {name: len(set(name.split("/")[:-1]) - set(row)) for name in found}
            found = [name for name in found if shared[name] == min(shared.values())]
        return found[0] if len(found) == 1 else None


def _plain(path: str) -> str:
    # macOS stores the accents in a file's name apart from their letters.
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]
