"""A process that compiles the kernels that it is sent. Halide uses one core, so several run."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

from polu_export.compiler.native.kernels.generate import generate
from polu_export.compiler.native.kernels.tiles import Cpu
from polu_export.compiler.native.specs import Kernel

_AVX2 = "x86-64-linux-sse41-avx-avx2-fma"
_AVX512 = f"{_AVX2}-f16c-avx512-avx512_skylake"
_TARGETS = {
    "avx2": (Cpu(8, 16), _AVX2),
    "avx512": (Cpu(16, 32), _AVX512),
    "neon": (Cpu(4, 32), "arm-64-linux"),
}
# Halide has VNNI only as part of Zen 4, whose other instructions some CPUs with VNNI lack.
_VNNI = (Cpu(16, 32, sums_four_bytes=True), f"{_AVX512}-avx512_cannonlake-avx512_zen4")
_BEYOND_VNNI = re.compile(
    r"^\s+(extrq|insertq|movnts[sd]|vperm(i2|t2)?b|vpmultishift|vpsh[lr]d|vpcompress[bw]"
    r"|vpexpand[bw]|vpopcnt|vpshufbitqmb|v?gf2p8|vpmadd52|v\w*bf16)",
    re.MULTILINE,
)


def compile_kernel(kernel: Kernel, name: str, variant: str, folder: Path, cc: list[str]) -> None:
    assembly = folder / f"{name}.s"
    if with_vnni := variant == "avx512" and kernel.multiplies_integers:
        generate(kernel, name, *_VNNI, assembly)
    if not with_vnni or _BEYOND_VNNI.search(assembly.read_text()):
        generate(kernel, name, *_TARGETS[variant], assembly)
    if subprocess.run([*cc, "-c", assembly.name], cwd=folder).returncode:
        sys.exit(1)  # The compiler has said why.


if __name__ == "__main__":
    for job in pickle.load(sys.stdin.buffer):
        compile_kernel(*job)
