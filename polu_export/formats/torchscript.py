"""TorchScript archives."""

import io
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from polu_export.errors import PoluError, explained
from polu_export.formats.zips import SIDE_EFFECTS, pack, read_entries

# `__setstate__` runs as the archive loads; `ops.x` and `classes.x` reach beyond torch's own maths.
_UNSAFE = re.compile(
    rf"__setstate__|\b(?:{'|'.join(SIDE_EFFECTS)})\b|\bops\s*\.(?!\s*(?:prim|aten)\b)|\btorch\.classes\b"
)


def load_torchscript(path: Path) -> torch.jit.ScriptModule:
    with explained(f"cannot read {path.name}"):
        entries = read_entries(path)
        for name, content in entries.items():
            if name.lower().endswith(".py") and (found := _UNSAFE.search(content.decode())):
                raise PoluError(f"{path.name} holds code ({found[0]}) that we will not run")
        module: torch.jit.ScriptModule = torch.jit.load(pack(entries), map_location="cpu")
    return module.eval()


def save_torchscript(module: nn.Module, example: Tensor, path: Path) -> None:
    buffer = io.BytesIO()
    with torch.no_grad():
        torch.jit.save(torch.jit.trace(module, example, check_trace=False), buffer)
    # The debug records hold stack traces.
    entries = {n: c for n, c in read_entries(buffer).items() if not n.endswith(".debug_pkl")}
    path.write_bytes(pack(entries).getbuffer())
