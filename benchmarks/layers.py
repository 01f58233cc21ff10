"""Each step of a package's native libraries, and its share of the core's peak. For x86-64."""

import subprocess
import tempfile
from pathlib import Path

import click

from polu_export.data.synthetic import synthetic_inputs
from polu_export.package.read import open_package
from polu_export.runtime.backends.native import Library
from polu_export.util.markdown import table

# For each kind of number: the products in one pass, and the instructions that add them to sum {n}.
_PASSES = {
    "avx512": {
        "float32": (16, "vfmadd231ps %zmm14, %zmm15, %zmm{n}"),
        "int16": (32, "vpdpwssd %zmm14, %zmm15, %zmm{n}"),
        "uint8": (64, "vpdpbusd %zmm14, %zmm15, %zmm{n}"),
    },
    "avx2": {
        "float32": (8, "vfmadd231ps %ymm14, %ymm15, %ymm{n}"),
        "int16": (16, "vpmaddwd %ymm14, %ymm15, %ymm13; vpaddd %ymm13, %ymm{n}, %ymm{n}"),
        "uint8": (
            32,
            "vpmaddubsw %ymm14, %ymm15, %ymm13; vpmaddwd %ymm14, %ymm13, %ymm13;"
            "vpaddd %ymm13, %ymm{n}, %ymm{n}",
        ),
    },
}
_SUMS, _TURNS = 12, 20_000_000
_PROGRAM = """
#include <stdio.h>
#include <time.h>
int main(void) {{
    __asm__ volatile("vzeroall");
    clock_t start = clock();
    for (long i = 0; i < {turns}; i++) __asm__ volatile("{body}");
    printf("%f", (double)(clock() - start) / CLOCKS_PER_SEC);
}}
"""


def peak(instructions: str, dtype: str) -> float:
    """Products a second, with every operand in a register."""
    products, line = _PASSES[instructions][dtype]
    body = "; ".join(line.format(n=n) for n in range(_SUMS))
    with tempfile.TemporaryDirectory() as scratch:
        source = _PROGRAM.format(turns=_TURNS, body=body).encode()
        subprocess.run(["cc", "-O2", "-xc", "-", "-o", f"{scratch}/peak"], input=source, check=True)
        seconds = min(float(subprocess.check_output(f"{scratch}/peak")) for _ in range(5))
    return products * _SUMS * _TURNS / seconds


@click.command(help=__doc__)
@click.argument("folder", type=Path)
def main(folder: Path) -> None:
    package = open_package(folder)
    contract = package.manifest.contract
    x = contract.encode(synthetic_inputs(contract.shape)[:1])
    for artifact in (
        artifact for artifact in package.manifest.artifacts if artifact.format.is_code
    ):
        library = Library(package.read(artifact.name), 1)
        stages, times = library.description.stages, library.profile(x, 200)
        peaks = {dtype: peak(library.instructions, dtype) for dtype in {s.dtype for s in stages}}
        rows = [
            [
                stage.name,
                f"{stage.core}, {stage.dtype}",
                f"{1e6 * seconds:.0f}",
                f"{stage.multiplications / seconds / peaks[stage.dtype]:.0%}",
            ]
            for stage, seconds in zip(stages, times, strict=True)
        ]
        print(table([artifact.name, "kernel", "microseconds", "share of peak"], rows), end="\n\n")


if __name__ == "__main__":
    main()
