"""Building the network that `--model` names: the user's own code, which they asked to run."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from torch import nn

from polu_export.errors import PoluError, explained


def build(spec: str) -> nn.Module:
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise PoluError(f"--model must be package.module:factory or file.py:factory, not {spec}")
    is_file = location.endswith(".py")
    # As `python file.py` and `python -m module` do, so that its own imports work.
    home = str(Path(location).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, home)
    try:
        with explained(f"--model {spec} failed"):
            module = _run_file(Path(location)) if is_file else importlib.import_module(location)
            network = getattr(module, name)()
    finally:
        sys.path.remove(home)
    if not isinstance(network, nn.Module):
        raise PoluError(f"--model {spec} gives a {type(network).__name__}, not a torch.nn.Module")
    return network


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
