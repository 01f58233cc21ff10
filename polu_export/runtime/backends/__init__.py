"""Back ends. Each module here has `load(content, threads, provider)`, which gives a `Backend`.

A module may set `OWN_THREADS` to say that its library, not `Engine`, spreads work over the cores.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from polu_export.errors import PoluError
from polu_export.util.arrays import Array

CPU = "CPUExecutionProvider"
# Providers that may compute a float32 graph in TF32, bfloat16 or float16, as they see fit.
_COARSE = ("coreml", "nvtensorrtrtx", "openvino", "qnn", "tensorrt")


class Backend(Protocol):
    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        """Safe to call from many threads."""

    def close(self) -> None: ...


def is_cpu(provider: str) -> bool:
    return provider.lower() in ("cpu", CPU.lower())


def has_float32(provider: str) -> bool:
    return provider.lower().removesuffix("executionprovider") not in _COARSE


def require_cpu(provider: str, what: str) -> None:
    if not is_cpu(provider):
        raise PoluError(f"{what} does not run on onnxruntime's providers: choose with --file")
