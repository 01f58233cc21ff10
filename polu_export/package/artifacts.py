"""The table of model files: the one place that knows what each file of a package is."""

from dataclasses import dataclass
from typing import Literal

MAX_DROP = 0.5  # the points of top-1 that a lossy file may lose by default
Form = Literal["float32", "uint8"]  # what the files take


@dataclass(frozen=True)
class Format:
    backend: str  # a module of `runtime.backends`
    shows_layers: bool = True  # to the gate
    any_size: bool = False  # whether it can leave height and width free
    is_code: bool = False  # Never loaded unless the user names it.


ONNX, LIBRARY = Format("onnx", any_size=True), Format("native", is_code=True)


@dataclass(frozen=True, kw_only=True)
class Artifact:
    key: str  # what `--file` takes
    name: str
    flags: tuple[str, ...]  # the options of `export` that together ask for it
    purpose: str
    builder: str  # a function from a `Job` to a `Built`, below `polu_export`
    format: Format = ONNX
    companions: tuple[str, ...] = ()  # other files that its builder writes
    # An exact file is held to the source's outputs. A lossy one is held to an accuracy budget when
    # it is exported, and after that to its own recorded outputs.
    lossy: bool = False
    needs_data: bool = False
    weight_error: float = 0  # what rounded weights may add to a layer's limit
    output_error: float = 0  # if set, its limit on the golden inputs, as a share of their outputs
    chunk: int = 2  # how many CIFAR-sized inputs a thread takes at a time, to stay in cache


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
        purpose="The network at half the size, with its weights stored in float16.",
        builder="compiler.fp16:build",
        lossy=True,
        weight_error=2e-3,
    ),
    Artifact(
        key="native",
        name="model.native.so",
        flags=("native",),
        purpose="The network as a shared library for Linux, declared in `model.native.h`.",
        builder="compiler.native.build:build_float",
        format=LIBRARY,
        companions=("model.native.h",),
        chunk=8,
    ),
    Artifact(
        key="native-int",
        name="model.native-int.so",
        flags=("native", "int8"),
        purpose="The same interface in 8-bit and 16-bit integers, with slightly different outputs.",
        builder="compiler.native.build:build_int",
        format=LIBRARY,
        lossy=True,
        needs_data=True,
        chunk=8,
    ),
    Artifact(
        key="native-int16",
        name="model.native-int16.so",
        flags=("native", "int16"),
        purpose="The same interface with 16-bit products, whose scales each picture sets.",
        builder="compiler.native.build:build_int16",
        format=LIBRARY,
        lossy=True,
        weight_error=2**-8,  # one step of bfloat16
        output_error=0.02,
        chunk=8,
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
# In the order of the table, each with the first row that it completes.
FLAGS = {a.flags[-1]: next(b for b in ARTIFACTS if b.flags[-1] == a.flags[-1]) for a in ARTIFACTS}


def find(choice: str) -> Artifact | None:
    """By its key or its name."""
    return next((a for a in ARTIFACTS if choice in (a.key, a.name)), None)


def chosen(flags: set[str]) -> list[Artifact]:
    """What these flags ask for. A file that is judged by layer brings `model.onnx`, its judge."""
    asked = [a for a in ARTIFACTS if flags.issuperset(a.flags)]
    if not asked or any(a.format.shows_layers for a in asked):
        flags = flags | set(PLAIN.flags)
    return [a for a in ARTIFACTS if flags.issuperset(a.flags)]
