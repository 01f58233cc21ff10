"""The table of model files: the one place that knows what each file of a package is."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from polu_export.package.targets import LINUX, MACOS, WEB, WINDOWS, System

MAX_DROP = 0.5  # the points of top-1 that a lossy file may lose by default
COARSE_SHARE = 0.02  # of its largest output, by which a network in 16 bits may typically err
Form = Literal["float32", "uint8"]  # what the files take
Input = Literal[Form, "picture"]


@dataclass(frozen=True)
class Format:
    backend: str  # a module of `runtime.backends`
    shows_layers: bool = True  # to the gate
    any_size: bool = False  # whether it can leave height and width free
    is_code: bool = False  # Never loaded unless the user names it.


ONNX, LIBRARY = Format("onnx", any_size=True), Format("native", is_code=True)
MODULE = Format("wasm")  # It imports nothing, so it can reach nothing.


@dataclass(frozen=True, kw_only=True)
class Artifact:
    key: str  # what `--file` takes
    name: str
    flags: tuple[str, ...]  # the options of `export` that together ask for it
    purpose: str
    builder: str  # a function from a `Job` to a `Built`, below `polu_export`
    format: Format = ONNX
    system: System | None = None  # set if it is compiled
    companions: tuple[str, ...] = ()  # other files that its builder writes
    # An exact file is held to the source's outputs. A lossy one is held to an accuracy budget when
    # it is exported, and after that to its own recorded outputs.
    lossy: bool = False
    needs_data: bool = False
    weight_error: float = 0  # what rounded weights may add to a layer's limit
    output_error: float = 0  # if set, its limit on the golden inputs, as a share of their outputs
    chunk: int = 2  # how many CIFAR-sized inputs a thread takes at a time, to stay in cache


def _libraries(system: System) -> list[Artifact]:
    def row(key: str, **fields: Any) -> Artifact:
        imported = [f"model.{key}{system.import_suffix}"] * bool(system.import_suffix)
        files = {"name": f"model.{key}{system.suffix}", "companions": ("model.native.h", *imported)}
        fields = {"builder": "compiler.native.build:build_float"} | files | fields
        return Artifact(key=key, format=LIBRARY, system=system, chunk=8, **fields)

    return [
        row(
            "native",
            flags=("native",),
            purpose=f"The network as a library for {system.name}, declared in `model.native.h`.",
        ),
        row(
            "native-int",
            flags=("native", "int8"),
            purpose="The same in 8-bit and 16-bit integers, with slightly different outputs.",
            builder="compiler.native.build:build_int",
            lossy=True,
            needs_data=True,
        ),
        row(
            "native-int16",
            flags=("native", "int16"),
            purpose="The same with 16-bit products, whose scales each picture sets.",
            lossy=True,
            weight_error=2**-8,  # one step of bfloat16
            output_error=COARSE_SHARE,
        ),
    ]


_WASM = Artifact(
    key="wasm",
    name="model.wasm",
    flags=("wasm",),
    purpose="The network for Node and browsers. `model.mjs` loads it, and `index.html` shows it.",
    builder="compiler.native.build:build_float",
    format=MODULE,
    system=WEB,
    companions=("model.mjs", "index.html"),
    chunk=8,
)
PLAIN = Artifact(
    key="onnx",
    name="model.onnx",
    flags=("onnx",),
    purpose="The network as it was defined.",
    builder="compiler.job:build_plain",
)
FAST = Artifact(
    key="fast",
    name="model.fast.onnx",
    flags=("onnx",),
    purpose="The same network in plain operators, rewritten for CPUs.",
    builder="compiler.job:build_fast",
)
ARTIFACTS = (
    PLAIN,
    FAST,
    Artifact(
        key="int8",
        name="model.int8.onnx",
        flags=("int8",),
        purpose="The network in 8-bit integers, with slightly different outputs.",
        builder="compiler.int8.build:build",
        lossy=True,
        needs_data=True,
        chunk=8,
    ),
    Artifact(
        key="fp16",
        name="model.fp16.onnx",
        flags=("fp16",),
        purpose="The network in half precision, for GPUs, at half the size.",
        builder="compiler.fp16:build",
        lossy=True,
        weight_error=2e-3,
    ),
    *(row for system in (LINUX, WINDOWS, MACOS) for row in _libraries(system)),
    _WASM,
    replace(
        _WASM,
        key="wasm-int",
        name="model.int.wasm",
        flags=("wasm", "int8"),
        purpose="The same module in 16-bit integers, with slightly different outputs.",
        builder="compiler.native.build:build_int",
        lossy=True,
        needs_data=True,
    ),
    Artifact(
        key="torchscript",
        name="model.torchscript",
        flags=("torchscript",),
        purpose="The network for `torch.jit.load`.",
        builder="api.torch_files:build_torchscript",
        format=Format("torchscript", shows_layers=False),
        chunk=16,
    ),
    Artifact(
        key="pt2",
        name="model.pt2",
        flags=("pt2",),
        purpose="The network for `torch.export.load`.",
        builder="api.torch_files:build_pt2",
        format=Format("pt2", shows_layers=False),
        chunk=16,
    ),
)
KINDS = [a for a in ARTIFACTS if a.system in (None, LINUX, WEB)]  # one for each key
# In the order of the table, each with the first row that it completes.
FLAGS = {a.flags[-1]: next(b for b in KINDS if b.flags[-1] == a.flags[-1]) for a in KINDS}


def find(choice: str, among: Iterable[Artifact] = ARTIFACTS) -> Artifact | None:
    """By its key or its name."""
    return next((a for a in among if choice in (a.key, a.name)), None)


def chosen(flags: set[str], system: System | None = None) -> list[Artifact]:
    """What these flags ask for. A file that is judged by layer brings `model.onnx`, its judge."""
    rows = [a for a in ARTIFACTS if a.system in (None, WEB, system)]
    asked = [a for a in rows if flags.issuperset(a.flags)]
    if not asked or any(a.format.shows_layers for a in asked):
        flags = flags | set(PLAIN.flags)
    return [a for a in rows if flags.issuperset(a.flags)]
