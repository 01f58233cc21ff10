"""TorchScript archives."""

import copy
import io
import re

import torch
from torch import Tensor, fx, nn

from polu_export.errors import PoluError, explained
from polu_export.formats.zips import SIDE_EFFECTS, Notes, notes_of, pack, read_entries

# `__setstate__` runs as the archive loads; `ops.x` and `classes.x` reach beyond torch's own maths.
_UNSAFE = re.compile(
    rf"__setstate__|\b(?:{'|'.join(SIDE_EFFECTS)})\b|\bops\s*\.(?!\s*(?:prim|aten)\b)|\btorch\.classes\b"
)
# The archive's own classes are named after the Python packages that they came from.
_OWN_CLASS = re.compile(r"(?<![\w.])__torch__(?!\.torch\.classes\b)(?:\.\w+)+")


def load_torchscript(content: bytes, name: str) -> tuple[torch.jit.ScriptModule, Notes]:
    with explained(f"cannot read {name}"):
        entries = read_entries(content)
        for code in (code for entry, code in entries.items() if entry.lower().endswith(".py")):
            if found := _UNSAFE.search(_OWN_CLASS.sub("own", code.decode())):
                raise PoluError(f"{name} holds code ({found[0]}) that we will not run")
        module: torch.jit.ScriptModule = torch.jit.load(pack(entries), map_location="cpu")
    return module.eval(), notes_of(entries)


def dump_torchscript(module: nn.Module, example: Tensor, notes: Notes) -> bytes:
    buffer = io.BytesIO()
    if any(isinstance(part, fx.GraphModule) for part in module.modules()):
        module = _traceable(copy.deepcopy(module))
    with torch.no_grad():
        torch.jit.save(torch.jit.trace(module, example, check_trace=False, strict=False), buffer)
    entries = read_entries(buffer.getvalue())
    # The debug records hold stack traces.
    return pack(
        {n: c for n, c in entries.items() if not n.endswith(".debug_pkl")}, notes
    ).getvalue()


def _traceable(module: nn.Module) -> nn.Module:
    """An exported program hands its sizes to `torch.ops`, where the tracer would freeze them."""
    for program in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        program.validate_inputs = False  # type: ignore[assignment]
        sizes: set[fx.Node] = set()
        for node in program.graph.find_nodes(
            op="call_function", target=torch.ops.aten.sym_size.int
        ):
            node.op, node.target = "call_method", "size"
            sizes.add(node)
        for node in (node for node in program.graph.nodes if sizes & {*node.all_input_nodes}):
            name = getattr(node.target, "_opname", None)
            if name is None:  # Arithmetic on sizes.
                sizes.add(node)
            elif hasattr(Tensor, name):
                node.op, node.target = "call_method", name
            elif found := getattr(torch, name, None):
                node.target = found
        program.recompile()
    return module
