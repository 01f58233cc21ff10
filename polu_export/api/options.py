"""The options of the commands that have no module of their own below."""

import os
from dataclasses import dataclass
from typing import get_args

from polu_export.package.artifacts import KINDS, Input
from polu_export.util.options import flag, switch

KEYS = ", ".join(artifact.key for artifact in KINDS)
_Data = str | os.PathLike[str] | None


@dataclass(frozen=True)
class ExportOptions:
    data: _Data = flag("Real images, for parity and lossy files. None is stored.", metavar="PATH")
    input: Input = flag(
        "What the files take. uint8 is channels last, and picture is that at any size.",
        default="float32",
        choices=get_args(Input),
    )
    dynamic_size: bool = switch("Leave height and width free in the ONNX files.")
    triton: bool = switch("Also write a Triton model repository.")


@dataclass(frozen=True)
class FileChoice:
    files: tuple[str, ...] = flag(f"Run only these: {KEYS}.", default=(), repeated="file")
    native: bool = switch("Also load and run the native libraries, which are code.")


@dataclass(frozen=True)
class CheckOptions:
    data: _Data = flag("Also compare on up to 512 of these images.", metavar="PATH")


@dataclass(frozen=True)
class EvalOptions:
    file: str | None = flag(f"Which model of a package: {KEYS}.  [default: fast]")
    limit: int | None = flag("Use only this many images.", int, least=1)


@dataclass(frozen=True)
class BenchOptions:
    data: _Data = flag("Also measure accuracy on these images.", metavar="PATH")
    limit: int | None = flag("Use only this many of them.", int, least=1)
    batch: int = flag("The batch size for throughput.", int, 64, least=1)
    seconds: float = flag("Time for each figure.", float, 2.0, least=0)
