"""A program as a shared library and its header."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from importlib.resources import files
from string import Template

import msgspec

from polu_export.compiler.native.program import Program
from polu_export.compiler.native.toolchain import Toolchain, run_tool
from polu_export.package.contract import Contract
from polu_export.package.targets import Target
from polu_export.runtime.tracing import Probe

_FLAGS = (
    "-O3",
    "-std=gnu11",
    "-shared",
    "-fPIC",
    "-pthread",
    "-s",
    "-Wl,-z,defs,-z,noexecstack,-Bsymbolic",
)
# The loader takes two libraries with one soname for the same, and gives every caller in a process
# the first function of a name. So ours have no soname, and a version that is their network's own.
_EXPORTS = Template("POLU_$network { global: polu_*; local: *; };")


def source(name: str) -> str:
    return files(__package__).joinpath("c", name).read_text("utf-8")


def header(contract: Contract) -> str:
    """It holds none of the user's text."""
    return Template(source("model.h")).substitute(
        input=msgspec.structs.replace(contract, dynamic_size=False).describe(),
        output=contract.describe_output(),
        input_type="unsigned char" if contract.dtype == "uint8" else "float",
        input_shape=", ".join(map(str, contract.file_shape)),
        input_size=math.prod(contract.shape),
        output_size=math.prod(contract.output_shape),
    )


def link(program: Program, contract: Contract, description: bytes, tools: Toolchain) -> bytes:
    names = tools.compile([step.kernel for step in program.steps])
    objects = sorted({f"{function}.o" for row in names for function in row})
    network = hashlib.sha256(program.weights)
    network.update(description + repr([step.kernel for step in program.steps]).encode())
    contents = {
        "model.h": header(contract),
        "program.h": _tables(program, names, contract, tools.target),
        "exports": _EXPORTS.substitute(network=network.hexdigest()[:16]),
        **{file: source(file) for file in ("runtime.c", "team.h")},
    }
    for file, text in contents.items():
        (tools.folder / file).write_text(text, "utf-8")
    (tools.folder / "weights.bin").write_bytes(program.weights)
    (tools.folder / "description.bin").write_bytes(description + b"\0")
    linking = ["-Wl,--version-script=exports", "-o", "library.so"]
    run_tool([*tools.cc, *_FLAGS, *linking, "runtime.c", *objects], tools.folder)
    return (tools.folder / "library.so").read_bytes()


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _tables(
    program: Program, names: Sequence[Sequence[str]], contract: Contract, target: Target
) -> str:
    lines = [f"int {name}_argv(void **);" for name in sorted({n for row in names for n in row})]
    steps, in_integers = [], any(step.kernel.core.precision.pack > 1 for step in program.steps)
    for index, (row, step) in enumerate(zip(names, program.steps, strict=True)):
        lines.append(_array(f"struct place places{index}", map(_braced, step.buffers)))
        variants = _braced(f"{name}_argv" for name in row)
        lines.append(_array(f"struct chore chores{index}", map(_braced, [*step.chores, (0,) * 4])))
        steps.append(_braced([variants, len(step.buffers), f"places{index}", f"chores{index}"]))
    # Each byte of a class name is spelled as a number, so none can be read as code.
    classes = (
        '"' + "".join(f"\\{byte:03o}" for byte in name.encode(errors="replace")) + '"'
        for name in contract.classes or ()
    )
    tests = (
        " && ".join(
            [
                "1",
                *(
                    f'HAS("{flag}")'
                    for flag in v.needs + (v.dot.needs if v.dot and in_integers else ())
                ),
            ]
        )
        for v in target.variants
    )
    lines += [
        _array("char *const variant_names", (f'"{v.name}"' for v in target.variants)),
        f"#define USABLE_VARIANTS {_braced(tests)}",
        _array("uint32_t no_probe", Probe()),
        _array("struct step steps", steps),
        _array("struct chore fills", map(_braced, [*program.workspace.fills, (0,) * 4])),
        _array("char *const classes", [*classes, 0]),
        f"#define WEIGHTS_SIZE {len(program.weights)}",
        f"#define WORKSPACE_SIZE {program.workspace.size}",
        f"#define MOST_BUFFERS {max(len(step.buffers) for step in program.steps)}",
        f"#define IN_INTEGERS {in_integers:d}",
    ]
    return "\n".join(lines) + "\n"


def _array(declaration: str, items: Iterable[object]) -> str:
    return f"static const {declaration}[] = {_braced(items)};"
