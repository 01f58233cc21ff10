"""Each step of a package's native libraries, and its share of the core's peak. For x86-64."""

import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

from polu_export.data.synthetic import synthetic_inputs
from polu_export.package.read import open_package
from polu_export.runtime.backends.native import Library
from polu_export.util.arrays import Array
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
        # A layer that is computed in bands has a step for each.
        layers: dict[tuple[str, str, str], Array] = defaultdict(lambda: np.zeros(2))
        for stage, seconds in zip(stages, times, strict=True):
            layers[stage.name, stage.core, stage.dtype] += seconds, stage.multiplications
        rows = [
            [name, f"{core}, {dtype}", f"{1e6 * took:.0f}", f"{work / took / peaks[dtype]:.0%}"]
            for (name, core, dtype), (took, work) in layers.items()
        ]
        print(table([artifact.name, "kernel", "microseconds", "share of peak"], rows), end="\n\n")


if __name__ == "__main__":
    main()
