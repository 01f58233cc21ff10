"""Opening a package, and refusing one that is damaged."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from polu_export.errors import PoluError, explained
from polu_export.package.artifacts import ARTIFACTS, FAST, Artifact, find
from polu_export.package.manifest import FORMAT, GOLDEN, MANIFEST, VERSION, Manifest
from polu_export.package.migrate import manifest_fields
from polu_export.util.files import checksum

_MAX_MANIFEST = 64 * 2**20
# Git may give these other line ends.
_TEXT = (".md", ".h", ".txt", ".pbtxt", ".json", ".mjs", ".html")
_INSIDE = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")


@dataclass(frozen=True)
class Package:
    folder: Path
    manifest: Manifest

    def verify(self, name: str) -> None:
        if name.endswith(_TEXT):
            self.read(name)
            return
        with explained(f"cannot read {self.folder / name}"):
            self._require(name, checksum(self._path(name)))

    def read(self, name: str) -> bytes:
        """A file's content. The very bytes that are given are checked against the manifest."""
        with explained(f"cannot read {self.folder / name}"):
            content = self._path(name).read_bytes()
        if name.endswith(_TEXT):
            content = content.replace(b"\r\n", b"\n")
        self._require(name, hashlib.sha256(content).hexdigest())
        return content

    def _path(self, name: str) -> Path:
        path, size = self.folder / name, self.manifest.files[name].size
        if not path.is_file():
            raise PoluError(f"the package is incomplete: {path} is missing")
        if not size <= path.stat().st_size <= size * (2 if name.endswith(_TEXT) else 1):
            self._require(name, "")
        return path

    def _require(self, name: str, digest: str) -> None:
        if digest != self.manifest.files[name].sha256:
            raise PoluError(
                f"the package is damaged, or was replaced as it was read: {self.folder / name} "
                "does not match its checksum"
            )

    def artifact(self, choice: str | None = None) -> Artifact:
        """The file that `choice` names, briefly or in full; by default the fast float one."""
        held = self.manifest.artifacts
        usable = [artifact for artifact in held if not artifact.format.is_code]
        found = FAST if FAST in held else next(iter(usable), None)
        if choice:
            found = find(choice, (*held, *ARTIFACTS))
        if found not in held:
            wanted = found.name if found else f"{choice or 'file'} of a kind that this release runs"
            raise PoluError(
                f"{self.folder} has no {wanted}; it holds {', '.join(a.name for a in held)}"
            )
        assert found
        return found


def open_package(folder: str | os.PathLike[str]) -> Package:
    folder = Path(folder)
    path = folder / MANIFEST
    with explained(f"{path} is damaged or cannot be read"):
        if not path.is_file():
            reason = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise PoluError(f"{folder} is not a package: {reason}")
        if path.stat().st_size > _MAX_MANIFEST:
            raise PoluError(f"{path} is larger than the limit of 64 MiB")
        fields = msgspec.json.decode(path.read_text("utf-8-sig"))
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise PoluError(f"{folder} is not a package: its {MANIFEST} is another program's")
        if (version := fields.get("version")) not in range(1, VERSION + 1):
            raise PoluError(
                f"{folder} has package format version {version}, and this release reads "
                f"up to {VERSION}: upgrade polu-export"
            )
        manifest = msgspec.convert(manifest_fields(fields), Manifest)
    for name in manifest.files:
        if not _INSIDE.fullmatch(name):
            raise PoluError(f"{path} lists {name!r}, which is not a file inside a package")
    verified = {file.name for file in manifest.parity.files}
    if (
        GOLDEN not in manifest.files
        or not verified
        or verified - {*manifest.unknown} != {*manifest.models}
    ):
        raise PoluError(f"{path} is damaged: its list of files is incomplete")
    return Package(folder, manifest)


def open_artifact(path: str | os.PathLike[str], choice: str | None) -> tuple[Package, Artifact]:
    """A package and one model of it, from the folder's path or from the model file's."""
    path = Path(path)
    if path.is_file():
        if choice is not None and not find(choice, [a for a in ARTIFACTS if a.name == path.name]):
            raise PoluError(f"{path} and --file {choice} name different files")
        path, choice = path.parent, path.name
    package = open_package(path)
    return package, package.artifact(choice)


def is_in_package(path: Path) -> bool:
    """Whether `path` stands for a package: its folder, or a model file beside its manifest."""
    if path.is_dir():  # A published model's folder has a configuration and no manifest.
        return (path / MANIFEST).exists() or not (path / "config.json").exists()
    return find(path.name) is not None and (path.parent / MANIFEST).is_file()
