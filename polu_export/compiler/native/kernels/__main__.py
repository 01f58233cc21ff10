"""A process that compiles the kernels that it is sent. Halide uses one core, so several run."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

from polu_export.compiler.native.kernels.sketch import Sketch
from polu_export.compiler.native.kernels.tiles import Cpu
from polu_export.compiler.native.specs import Kernel
from polu_export.package.targets import Variant


def compile_kernel(
    kernel: Kernel, name: str, variant: Variant, folder: Path, cc: list[str]
) -> None:
    assembly = folder / f"{name}.s"
    for form in filter(None, (variant.dot if kernel.core.precision.pack > 1 else None, variant)):
        sketch = Sketch(kernel, Cpu(form.lanes, form.registers, form is variant.dot))
        kernel.core.define(sketch)
        sketch.compile(assembly, name, form.features)
        if not (form.forbids and re.search(rf"\n\s+({form.forbids})", assembly.read_text())):
            break
    # Halide asks for data that is read only once, and ours is to stay in cache.
    assembly.write_text(assembly.read_text().replace("prefetchnta", "prefetcht0"))
    if subprocess.run([*cc, "-c", assembly.name], cwd=folder).returncode:
        sys.exit(1)  # The compiler has said why.


if __name__ == "__main__":
    for job in pickle.load(sys.stdin.buffer):
        compile_kernel(*job)
