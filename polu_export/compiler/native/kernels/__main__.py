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
    is_edited = zig.target.machine == "x86_64"
    path = zig.folder / f"{name}.{'s' if is_edited else 'o'}"
    for form in dict.fromkeys([variant.form(kernel.core.precision.pack > 1), variant]):
        sketch = Sketch(kernel, Cpu(form.lanes, form.registers, form is variant.dot))
        kernel.core.define(sketch)
        sketch.compile(path, name, [zig.target.halide, form.features])
        if not (form.forbids and re.search(rf"\n\s+({form.forbids})", path.read_text())):
            break
    if is_edited:  # Halide asks for data that is read only once, and ours is to stay in cache.
        path.write_text(path.read_text().replace("prefetchnta", "prefetcht0"))
        zig("-c", path.name, "-o", f"{name}.o")


if __name__ == "__main__":
    try:
        for job in pickle.load(sys.stdin.buffer):
            compile_kernel(*job)
    except PoluError as error:
        sys.exit(str(error))
