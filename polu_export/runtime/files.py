"""Any model file of a package as a `Runner`."""

import importlib.util
from pathlib import Path

from polu_export.errors import PoluError
from polu_export.runtime.engine import Engine
from polu_export.runtime.session import CPU, find_provider
from polu_export.util.arrays import Runner


def open_runner(path: Path, threads: int | None = None, provider: str = CPU) -> Runner:
    if path.suffix == ".onnx":
        return Engine(path.read_bytes(), threads, provider)
    if find_provider(provider) != CPU:
        raise PoluError(f"{path.name} does not run on onnxruntime's providers: choose with --file")
    if importlib.util.find_spec("torch") is None:
        raise PoluError(f"{path.name} needs torch, which is not installed: choose with --file")
    from polu_export.runtime.torch_files import open_torch_file

    return open_torch_file(path, threads)
