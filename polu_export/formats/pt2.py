"""`.pt2` archives.

`torch.export.load` unpickles payloads, loads shared libraries, evaluates size expressions,
executes guards and pastes names into Python source. It is therefore given a copy that holds only
raw tensors, ATen operators and plain names.
"""

import io
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from polu_export.errors import explained
from polu_export.formats.zips import SIDE_EFFECTS, pack, read_entries

_PROGRAM, _SAMPLE = "models/model.json", "data/sample_inputs/model.pt"
_CONFIGS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_KEPT = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|data/(weights/weight|constants/tensor)_\d+"
)
_NAME = re.compile(r"[\w.+>-]*")
_TARGET = re.compile(
    r"torch\.ops\.(?:aten|prims)\.(\w+)\.\w+"
    r"|_operator\.(?:getitem|add|sub|mul|floordiv|mod|[gl][et]|eq|ne)"
)
_SIZE = re.compile(
    r"(?:'[su]\d+'|[\d(), =<>+-]|(?:Symbol|Integer|Add|Mul|FloorDiv|Mod|Max|Min|Equality|Unequality"
    r"|(?:Strict)?(?:Greater|Less)Than|positive|nonnegative|integer|True|true)\b)*"
)
_TREE = re.compile(
    r"(?:[\d\[\]{},: ]|null"
    r'|"(?:type|context|children_spec|null|\[\]|builtins\.(?:tuple|dict|list))")*'
)


def _vetted(value: Any, key: str = "") -> Any:
    """`value` without its stack traces and guards, if all that is left is harmless."""
    if key in ("metadata", "guards_code", "extra_attrs"):
        return type(value)()
    if isinstance(value, dict):
        return {_vetted(name): _vetted(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_vetted(item) for item in value]
    if key == "use_pickle" and value:
        raise ValueError("it holds a pickled object, which could run code")
    if isinstance(value, str):
        patterns = {"target": _TARGET, "as_operator": _TARGET, "expr_str": _SIZE}
        pattern = _TREE if key in ("in_spec", "out_spec") else patterns.get(key, _NAME)
        match = pattern.fullmatch(value)
        if not match or SIDE_EFFECTS & set(match.groups()):
            raise ValueError(f"it holds {value[:80]!r}, which could run code")
    return value


def _clean(source: Path | io.BytesIO) -> io.BytesIO:
    entries = read_entries(source)
    if _PROGRAM not in entries:
        raise ValueError("it holds no exported program; save one with torch.export.save")
    kept = {name: content for name, content in entries.items() if _KEPT.fullmatch(name)}
    for name in (_PROGRAM, *_CONFIGS):
        kept[name] = json.dumps(_vetted(json.loads(entries[name]))).encode()
    kept[_SAMPLE] = entries[_SAMPLE]
    if kept[_SAMPLE]:
        try:  # torch tries this too, but then falls back to a full unpickle.
            torch.load(io.BytesIO(kept[_SAMPLE]), weights_only=True)
        except Exception:
            raise ValueError("its sample inputs are not plain CPU tensors") from None
    return pack(kept)


def load_pt2(path: Path) -> ExportedProgram:
    with explained(f"cannot read {path.name}"):
        return torch.export.load(_clean(path))


def save_pt2(program: ExportedProgram, path: Path) -> None:
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    path.write_bytes(_clean(buffer).getbuffer())
