"""How a file is run."""

from dataclasses import dataclass

from polu_export.util.options import flag


@dataclass(frozen=True)
class RunOptions:
    threads: int | None = flag("Cores to use.  [default: all that are allowed]", int, least=1)
    provider: str = flag("onnxruntime's execution provider.", default="cpu")
