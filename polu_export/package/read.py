"""Opening a package, and refusing one that is damaged."""

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from polu_export.errors import PoluError, explained
from polu_export.package.manifest import FORMAT, GOLDEN, MANIFEST, MODELS, README, VERSION, Manifest
from polu_export.util.files import checksum

_MAX_MANIFEST = 64 * 2**20


class _Header(msgspec.Struct):
    format: object = None
    version: object = None


@dataclass(frozen=True)
class Package:
    folder: Path
    manifest: Manifest

    def path(self, name: str) -> Path:
        """A file of the package, once its checksum has been verified."""
        path, entry = self.folder / name, self.manifest.files[name]
        if not path.is_file():
            raise PoluError(f"the package is incomplete: {path} is missing")
        with explained(f"cannot read {path}"):
            if path.stat().st_size != entry.size or checksum(path) != entry.sha256:
                raise PoluError(f"the package is damaged: {path} does not match its checksum")
        return path

    def model(self, choice: str | None = None) -> str:
        """The file that `choice` names, briefly or in full; by default the fast float one."""
        held = self.manifest.models
        if choice is None:
            return next(name for name in MODELS.values() if name in held)
        if (name := MODELS.get(choice, choice)) not in held:
            raise PoluError(f"{self.folder} has no {name}; it holds {', '.join(held)}")
        return name


def open_package(folder: str | os.PathLike[str]) -> Package:
    folder = Path(folder)
    path = folder / MANIFEST
    if not path.is_file():
        reason = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise PoluError(f"{folder} is not a package: {reason}")
    with explained(f"{path} is damaged"):
        if path.stat().st_size > _MAX_MANIFEST:
            raise PoluError(f"{path} is larger than the limit of 64 MiB")
        text = path.read_text("utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise PoluError(f"{folder} is not a package: its {MANIFEST} is another program's")
        if header.version != VERSION:
            raise PoluError(
                f"{folder} has package format version {header.version}, and this release reads "
                f"up to {VERSION}: upgrade polu-export"
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    for name in manifest.files:
        if name not in (*MODELS.values(), GOLDEN, README):
            raise PoluError(f"{path} lists {name!r}, which is not a file inside a package")
    verified = {file.name for file in manifest.parity.files}
    if GOLDEN not in manifest.files or not verified or verified != set(manifest.models):
        raise PoluError(f"{path} is damaged: its list of files is incomplete")
    return Package(folder, manifest)


def open_package_or_file(path: str | os.PathLike[str], choice: str | None) -> tuple[Package, str]:
    """A package and one model of it, from the folder's path or from the model file's."""
    path = Path(path)
    if path.is_file():
        if choice is not None and MODELS.get(choice, choice) != path.name:
            raise PoluError(f"{path} and --file {choice} name different files")
        path, choice = path.parent, path.name
    package = open_package(path)
    return package, package.model(choice)


def is_in_package(path: Path) -> bool:
    """Whether `path` stands for a package: a folder, or a model file beside a manifest."""
    return path.is_dir() or (path.name in MODELS.values() and path.with_name(MANIFEST).is_file())
