"""A program as a library and its header."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import get_args

import msgspec

from polu_export.compiler.native.program import Program
from polu_export.compiler.native.toolchain import Toolchain
from polu_export.data.transform import MAX_RESIZED_PIXELS
from polu_export.package.contract import LUMA, Contract, Task, Values
from polu_export.package.targets import WEB, Variant
from polu_export.runtime.tracing import Probe

# Pictures must be resized with the same roundings on every CPU.
_FLAGS = ("-O3", "-std=gnu23", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-g0")
# The loader takes two libraries with one soname for the same, and gives every caller in a process
# the first function of a name. So ours have no soname, and a version that is their network's own.
_EXPORTS = Template("POLU_$network { global: polu_*; local: *; };")


def source(name: str, folder: str = "c") -> str:
    return files(__package__).joinpath(folder, name).read_text("utf-8")


def header(contract: Contract, package: str) -> str:
    """It holds none of the user's text. `package` tells it from any other network's."""
    outputs = math.prod(contract.output_shape)
    return Template(source("model.h")).substitute(
        input=contract.of_one_size().describe(),
        output=contract.describe_output(),
        package=package,
        input_type="unsigned char" if contract.dtype == "uint8" else "float",
        input_shape=", ".join(map(str, contract.file_shape)),
        input_size=math.prod(contract.shape),
        output_size=outputs,
        class_count=outputs if contract.task == "features" else contract.class_count,
    )


def link(
    program: Program,
    contract: Contract,
    package: str,
    description: bytes,
    tools: Toolchain,
    name: str,
) -> bytes:
    """The library, which is also left in the tools' folder under `name`."""
    system, kernels = tools.target.system, [step.kernel for step in program.steps]
    variants = tools.target.variants_for(program.in_integers)
    names = tools.compile(kernels, variants)
    network = hashlib.sha256(program.weights)
    network.update(description + repr(kernels).encode())
    tables = [*_steps(program, names, variants), *_contract(contract)]
    contents = {
        **{file.name: source(file.name) for file in files(__package__).joinpath("c").iterdir()},
        "model.h": header(contract, package),
        "program.h": "\n".join([*tables, f"#define OWN_MODEL polu_model_{package}\n"]),
        "exports": _EXPORTS.substitute(network=network.hexdigest()[:16]),
        # Windows limits the length of a command.
        "objects": " ".join(sorted({f"{function}.o" for row in names for function in row})),
    }
    for file, text in contents.items():
        (tools.folder / file).write_text(text, "utf-8")
    (tools.folder / "weights.bin").write_bytes(program.weights)
    (tools.folder / "description.bin").write_bytes(description)
    exports = []
    if system.import_suffix:
        exports = [f"-Wl,--out-implib,{Path(name).with_suffix(system.import_suffix)}"]
    if system is WEB:
        offered = re.findall(r"POLU_API .*?(polu_\w+)\(", contents["model.h"] + source("runtime.c"))
        exports = [f"-Wl,--export={function}" for function in offered]
    tools.zig(*_FLAGS, f'-DPLATFORM="{system.header}"', "-c", "runtime.c", "-o", "runtime.o")
    tools.zig("-O3", "-s", "runtime.o", "@objects", *system.library, *exports, "-o", name)
    return (tools.folder / name).read_bytes()


def _steps(
    program: Program, names: Sequence[Sequence[str]], variants: Sequence[Variant]
) -> list[str]:
    lines = [f"int {name}_argv(void **);" for name in sorted({n for row in names for n in row})]
    steps = []
    for index, (row, step) in enumerate(zip(names, program.steps, strict=True)):
        lines.append(_array(f"struct place places{index}", map(_braced, step.buffers)))
        functions = _braced(f"{name}_argv" for name in row)
        lines.append(_array(f"struct chore chores{index}", map(_braced, [*step.chores, (0,) * 4])))
        steps.append(_braced([functions, len(step.buffers), f"places{index}", f"chores{index}"]))
    needs = (dict.fromkeys(v.needs + v.form(program.in_integers).needs) for v in variants)
    tests = (" && ".join(["1", *(f"HAS_{flag}" for flag in flags)]) for flags in needs)
    return [
        *lines,
        _array("char *const variant_names", (f'"{v.name}"' for v in variants)),
        f"#define USABLE_VARIANTS {_braced(tests)}",
        _array("uint32_t no_probe", Probe()),
        _array("struct step steps", steps),
        _array("struct chore fills", map(_braced, [*program.workspace.fills, (0,) * 4])),
        f"#define WORKSPACE_SIZE {program.workspace.size}",
        f"#define MOST_BUFFERS {max(len(step.buffers) for step in program.steps)}",
        f"#define IN_INTEGERS {program.in_integers:d}",
    ]


def _contract(contract: Contract) -> list[str]:
    # Each byte of a class name is spelled as a number, so none can be read as code.
    classes = (
        '"' + "".join(f"\\{byte:03o}" for byte in name.encode(errors="replace")) + '"'
        for name in contract.classes or ()
    )
    transform = {}
    if contract.takes_pictures:
        transform = msgspec.structs.asdict(contract.for_pictures())
    fields = (
        f".{name} = {_braced(value) if isinstance(value, tuple) else str(value).lower()}"
        for name, value in (transform | {"most_pixels": MAX_RESIZED_PIXELS}).items()
    )
    choices = ("TASK", Task, contract.task), ("VALUES", Values, contract.values)
    return [
        _array("char *const classes", [*classes, 0]),
        _array("float luma", LUMA),
        f"#define TRANSFORM {_braced(fields)}",
        *(
            f"#define {field}_{each.upper().replace('-', '_')} {each == chosen:d}"
            for field, kind, chosen in choices
            for each in get_args(kind)
        ),
    ]


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _array(declaration: str, items: Iterable[object]) -> str:
    return f"static const {declaration}[] = {_braced(items)};"
