"""A process that compiles the kernels that it is sent. Halide uses one core, so several run."""

import pickle
import re
import sys

from polu_export.compiler.native.kernels.sketch import Sketch
from polu_export.compiler.native.kernels.tiles import Cpu
from polu_export.compiler.native.specs import Kernel
from polu_export.compiler.native.toolchain import Zig
from polu_export.errors import PoluError
from polu_export.package.targets import Variant


def compile_kernel(kernel: Kernel, name: str, variant: Variant, zig: Zig) -> None:
    path = zig.folder / f"{name}.{'s' if variant.edits else 'o'}"
    for form in dict.fromkeys([variant.form(kernel.core.precision.pack > 1), variant]):
        sketch = Sketch(kernel, Cpu(form.lanes, form.registers, form is variant.dot, form.unrolls))
        kernel.core.define(sketch)
        sketch.compile(path, name, [zig.target.halide, form.features])
        if not (form.forbids and re.search(rf"\n\s+({form.forbids})", path.read_text())):
            break
    for old, new in variant.edits:
        path.write_text(path.read_text().replace(old, new))
    if variant.edits:
        zig("-c", path.name, "-o", f"{name}.o")


if __name__ == "__main__":
    try:
        for job in pickle.load(sys.stdin.buffer):
            compile_kernel(*job)
    except PoluError as error:
        sys.exit(str(error))
