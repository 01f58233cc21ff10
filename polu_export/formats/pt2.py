"""`.pt2` archives.

`torch.export.load` unpickles payloads, loads shared libraries, evaluates size expressions,
executes guards and pastes names into Python source. It is therefore given a copy that holds only
raw tensors, ATen operators and plain names.
"""

import io
import json
import re
from typing import Any

import torch
from torch.export import ExportedProgram

from polu_export.errors import explained
from polu_export.formats.zips import SIDE_EFFECTS, Notes, notes_of, pack, read_entries

_PROGRAM, _SAMPLE = "models/model.json", "data/sample_inputs/model.pt"
_CONFIGS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_KEPT = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|data/(weights/weight|constants/tensor)_\d+"
)
_NAME = re.compile(r"[\w.+>-]*")
_TARGET = re.compile(
    r"torch\.ops\.(?:aten|prims)\.(\w+)\.\w+"
    r"|_operator\.(?:getitem|add|sub|mul|floordiv|mod|[gl][et]|eq|ne|truediv|pow|neg)"
    r"|torch\.(?:sym_(?:int|float|max|min)|ops\.higher_order\.wrap_with_(?:set_grad_enabled|autocast))"
)
_SIZE = re.compile(
    r"(?:'[su]\d+'|[\d(), =<>+-]|(?:Symbol|Integer|Add|Mul|FloorDiv|Mod|Max|Min|Equality|Unequality"
    r"|(?:Strict)?(?:Greater|Less)Than|positive|nonnegative|integer|True|true)\b)*"
)
_TEXT = re.compile(r"[^'\"\\\n\r]*")  # An operator's argument, such as an einsum's equation.
_SEQUENCES = (None, "builtins.tuple", "builtins.list")


def _vetted(value: Any, key: str = "") -> Any:
    """`value` for the CPU, without stack traces and guards, if all that is left is harmless."""
    if key in ("metadata", "guards_code", "extra_attrs", "treespec_namedtuple_fields"):
        return type(value)()
    if key in ("device", "as_device") and isinstance(value, dict):
        return {"type": "cpu", "index": None}
    if isinstance(value, dict):
        return {_vetted(name): _vetted(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_vetted(item) for item in value]
    if key == "use_pickle" and value:
        raise ValueError("it holds a pickled object, which could run code")
    if key in ("in_spec", "out_spec") and value:
        protocol, tree = json.loads(value)
        return json.dumps([int(protocol), _plain_tree(tree)])
    if isinstance(value, str):
        patterns = {
            "target": _TARGET,
            "as_operator": _TARGET,
            "expr_str": _SIZE,
            "as_string": _TEXT,
        }
        match = patterns.get(key, _NAME).fullmatch(value)
        if not match or SIDE_EFFECTS & set(match.groups()):
            raise ValueError(f"it holds {value[:80]!r}, which could run code")
    return value


def _plain_tree(tree: dict[str, Any]) -> dict[str, Any]:
    """The nesting of inputs or outputs, with a tuple or a dict for any class that it names."""
    children = [_plain_tree(child) for child in tree["children_spec"]]
    kind, context = tree["type"], "null"
    if kind is None:
        return {"type": None, "context": None, "children_spec": []}
    if kind not in _SEQUENCES:
        keys = None if "namedtuple" in kind else json.loads(tree["context"])
        named = isinstance(keys, list) and all(isinstance(name, str) for name in keys)
        kind, context = (
            ("builtins.dict", json.dumps(_vetted(keys))) if named else (_SEQUENCES[1], "null")
        )
    return {"type": kind, "context": context, "children_spec": children}


def _clean(entries: dict[str, bytes]) -> dict[str, bytes]:
    if _PROGRAM not in entries:
        raise ValueError("it holds no exported program; save one with torch.export.save")
    kept = {name: content for name, content in entries.items() if _KEPT.fullmatch(name)}
    for name in (_PROGRAM, *_CONFIGS):
        kept[name] = json.dumps(_vetted(json.loads(entries[name]))).encode()
    sample = io.BytesIO()
    if entries[_SAMPLE]:
        try:  # torch tries this too, but then falls back to a full unpickle.
            torch.save(torch.load(io.BytesIO(entries[_SAMPLE]), "cpu", weights_only=True), sample)
        except Exception:
            raise ValueError("its sample inputs are not plain tensors") from None
    return kept | {_SAMPLE: sample.getvalue()}


def load_pt2(content: bytes, name: str) -> tuple[ExportedProgram, Notes]:
    with explained(f"cannot read {name}"):
        entries = read_entries(content)
        return torch.export.load(pack(_clean(entries))), notes_of(entries)


def dump_pt2(program: ExportedProgram, notes: Notes) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return pack(_clean(read_entries(buffer.getvalue())), notes).getvalue()
