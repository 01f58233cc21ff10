"""`manifest.json`: what a package holds, what it takes and how it was verified."""

from typing import Any

import msgspec

from polu_export.package.artifacts import ARTIFACTS, Artifact, find
from polu_export.package.contract import Contract
from polu_export.package.results import LossyResult, Report
from polu_ops import Variant

FORMAT = "polu-export package"
VERSION = 3

MANIFEST, GOLDEN, README, TRITON = "manifest.json", "golden.npz", "README.md", "triton/"
EXAMPLE = "example."  # how the names of the example's files start


class File(msgspec.Struct, frozen=True):
    sha256: str
    size: int


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which source was exported, and how it was read. It holds no path."""

    sha256: str | None = None  # of a file
    repository: str | None = None  # on the Hugging Face hub
    revision: str | None = None
    weights: str | None = None
    variant: Variant | None = None
    output_key: str | None = None
    overridden: tuple[str, ...] = ()  # where flags replaced what the source says of itself


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    written_with: dict[str, str]
    source: Origin = Origin()
    contract: Contract
    variant: str | None  # None for a network without PoLU
    architecture: dict[str, Any] | None  # None for a network that is not ours
    near_misses: tuple[str, ...]
    files: dict[str, File]
    top1: float | None = None  # of the exact files, on the labelled images of the export
    accuracy: dict[str, LossyResult] = {}  # of each lossy file that was judged on images, by key
    parity: Report

    @property
    def artifacts(self) -> list[Artifact]:
        return [artifact for artifact in ARTIFACTS if artifact.name in self.files]

    @property
    def models(self) -> list[str]:
        return [artifact.name for artifact in self.artifacts]

    @property
    def int8(self) -> LossyResult | None:
        return self.accuracy.get("int8")

    @property
    def unknown(self) -> list[str]:
        """Files of kinds that a later release added."""
        known = {GOLDEN, README, *(name for a in ARTIFACTS for name in a.companions)}
        prefixes = TRITON, EXAMPLE
        return [n for n in self.files if not (n in known or find(n) or n.startswith(prefixes))]
