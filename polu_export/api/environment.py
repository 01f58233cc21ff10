"""What a result was obtained with."""

import platform
import sys
from importlib.metadata import version

from polu_export.util.machine import cpu_name

_LIBRARIES = ("torch", "onnx", "onnxruntime", "halide", "transformers", "timm")


def versions() -> dict[str, str]:
    """Of the libraries that this process has used."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    found = {name: str(number) for name, number in loaded.items() if number}
    return {"polu-export": version("polu-export"), "python": platform.python_version()} | found


def environment() -> dict[str, str]:
    return {"cpu": cpu_name()} | versions()
