"""What the builders can be told."""

from dataclasses import dataclass

from polu_export.package.artifacts import MAX_DROP
from polu_export.package.targets import TARGETS
from polu_export.util.options import flag, switch


@dataclass(frozen=True)
class CompileOptions:
    max_drop: float = flag("Points of top-1 that a lossy file may lose.", float, MAX_DROP, least=0)
    compact: bool = switch("Smaller, slower files: no transformed kernels.")
    target: str | None = flag("Of native files.  [default: this machine]", choices=tuple(TARGETS))
