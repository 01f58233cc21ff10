"""The table of machines that native code is built for."""

import platform
import sys
from dataclasses import dataclass

from polu_export.errors import PoluError


@dataclass(frozen=True)
class Variant:
    """One form of every kernel. A library takes the last one that its CPU can run."""

    name: str
    features: str  # Halide's target
    lanes: int  # floats in a vector
    registers: int
    needs: tuple[str, ...] = ()  # the CPU's flags
    # The form for integers, if one instruction can add four products of bytes to a lane.
    dot: "Variant | None" = None
    forbids: str = ""  # instructions that `features` allows, but `needs` does not ensure


@dataclass(frozen=True)
class Target:
    machine: str  # as `platform.machine()` and qemu name it
    elf: int  # its number in a library's header
    variants: tuple[Variant, ...]
    multiplies_bytes: bool = True  # unsigned by signed


_AVX2 = "x86-64-linux-sse41-avx-avx2-fma"
_AVX512 = f"{_AVX2}-f16c-avx512-avx512_skylake"
_WIDE = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd")
# Halide has VNNI only as part of Zen 4, whose other instructions some CPUs with VNNI lack.
_ZEN4 = (
    r"extrq|insertq|movnts[sd]|vperm(i2|t2)?b|vpmultishift|vpsh[lr]d|vpcompress[bw]"
    r"|vpexpand[bw]|vpopcnt|vpshufbitqmb|v?gf2p8|vpmadd52|v\w*bf16"
)
_VNNI = Variant(
    "vnni", f"{_AVX512}-avx512_cannonlake-avx512_zen4", 16, 32, ("avx512vnni",), forbids=_ZEN4
)
_X86 = (
    Variant("avx2", _AVX2, 8, 16, ("avx2", "fma", "bmi2")),
    Variant("avx512", _AVX512, 16, 32, _WIDE, _VNNI),
)
TARGETS = {
    "x86-64": Target("x86_64", 62, _X86),
    "aarch64": Target("aarch64", 183, (Variant("neon", "arm-64-linux", 4, 32),), False),
}


def host_target() -> Target:
    for target in TARGETS.values():
        if (sys.platform, platform.machine()) == ("linux", target.machine):
            return target
    raise PoluError("native files are built and run on Linux, on x86-64 or aarch64")
