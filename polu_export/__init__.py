"""Train PoLU networks and export them as verified, fast ONNX packages.

Each name is imported on first use, so that serving never loads torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from polu_export.errors import MismatchError, PoluError, PoluWarning

if TYPE_CHECKING:
    from polu_export.api.check import check
    from polu_export.api.evaluate import evaluate
    from polu_export.api.export import export
    from polu_export.api.train import train
    from polu_export.data.tree import find_pictures
    from polu_export.frontend.readers.dispatch import load
    from polu_export.models.architecture import Architecture
    from polu_export.models.checkpoint import save
    from polu_export.models.convert import convert
    from polu_export.models.nin import NIN
    from polu_export.runtime.predictor import Prediction, Predictor
    from polu_ops.module import PoLU

# onnxruntime reports to its makers unless it finds this when it starts. It is the one setting of
# the process that the library makes.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "NIN",
    "Architecture",
    "MismatchError",
    "PoLU",
    "PoluError",
    "PoluWarning",
    "Prediction",
    "Predictor",
    "check",
    "convert",
    "evaluate",
    "export",
    "find_pictures",
    "load",
    "save",
    "train",
]
_HOMES = {
    "NIN": ".models.nin",
    "Architecture": ".models.architecture",
    "PoLU": "polu_ops.module",
    "Prediction": ".runtime.predictor",
    "Predictor": ".runtime.predictor",
    "check": ".api.check",
    "convert": ".models.convert",
    "evaluate": ".api.evaluate",
    "export": ".api.export",
    "find_pictures": ".data.tree",
    "load": ".frontend.readers.dispatch",
    "save": ".models.checkpoint",
    "train": ".api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
