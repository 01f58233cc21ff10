"""The table of machines that code is compiled for."""

import platform
import sys
from dataclasses import dataclass
from typing import Literal

from polu_export.errors import PoluError


@dataclass(frozen=True)
class Variant:
    """One form of every kernel. A library takes the last one that its CPU can run."""

    name: str
    features: str  # as Halide names them
    lanes: int  # floats in a vector
    registers: int
    needs: tuple[str, ...] = ()  # the CPU's flags, as `cpu.h` names them
    # The form for integers, if one instruction can add four products of bytes to a lane.
    dot: "Variant | None" = None
    forbids: str = ""  # instructions that `features` allows, but `needs` does not ensure
    unrolls: bool = True  # Node's compiler starts all the loads of a long loop at once, and spills.
    edits: tuple[tuple[str, str], ...] = ()  # instructions of Halide's, and better ones

    def form(self, in_integers: bool) -> "Variant":
        return self.dot if in_integers and self.dot else self


@dataclass(frozen=True)
class System:
    name: str
    platform: str  # as `sys.platform` names it
    suffix: str  # of a library
    header: str  # its threads and memory, in C
    library: tuple[str, ...]  # Zig's flags
    program: tuple[str, ...] = ()  # the same for a program that uses one
    import_suffix: str = ""  # of the file that a program links in the library's place


@dataclass(frozen=True)
class Target:
    system: System
    machine: str  # as qemu and Zig name it
    triple: str  # Zig's
    halide: str
    variants: tuple[Variant, ...]
    magic: bytes  # a pattern for the start of its libraries
    # The inputs that its byte products take, if it has any. Weights are always signed.
    byte_inputs: Literal["unsigned", "signed"] | None = "unsigned"
    cpu: str = "baseline"  # Zig's

    def variants_for(self, in_integers: bool) -> list[Variant]:
        """Without those that would repeat the one before."""
        forms = [variant.form(in_integers).features for variant in self.variants]
        return [v for i, v in enumerate(self.variants) if forms[i] not in forms[:i]]

    def describe(self) -> str:
        return f"{self.system.name} on {self.machine}"


_STACK = "-Wl,-z,stack-size=1048576"  # musl gives threads as much stack as a library asks for.
_ELF = ("-shared", "-fPIC", "-Wl,-z,defs,-Bsymbolic,--version-script=exports", _STACK)
_BARE = ("-nostdlib", "-lkernel32", "-lucrtbase")
_CONSOLE = (*_BARE, "-Wl,--subsystem,console,--entry,mainCRTStartup")
_WASM = ("-Wl,--no-entry", _STACK)
LINUX = System("Linux", "linux", ".so", "on_posix.h", _ELF)
WINDOWS = System("Windows", "win32", ".dll", "on_windows.h", ("-shared", *_BARE), _CONSOLE, ".lib")
MACOS = System("macOS", "darwin", ".dylib", "on_posix.h", ("-shared",))
WEB = System("WebAssembly", "", ".wasm", "on_wasm.h", _WASM)

_AVX2 = "sse41-avx-avx2-fma"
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
_KEEP = (("prefetchnta", "prefetcht0"),)  # Halide asks for data that will be read only once.
_X86 = (
    Variant("avx2", _AVX2, 8, 16, ("avx2", "fma", "bmi2"), edits=_KEEP),
    Variant("avx512", _AVX512, 16, 32, _WIDE, _VNNI, edits=_KEEP),
)
_ARM = (
    Variant("neon", "", 4, 32),
    Variant("neon-dot", "", 4, 32, dot=Variant("dot", "arm_dot_prod", 4, 32, ("asimddp",))),
)
# The first of each pair takes eight instructions, for the sake of NaN, which Halide ignores anyway.
_PLAIN_ORDER = (("f32x4.min", "f32x4.pmin"), ("f32x4.max", "f32x4.pmax"))
_SIMD = (Variant("simd128", "wasm_simd128", 4, 12, unrolls=False, edits=_PLAIN_ORDER),)
TARGETS = {
    "x86-64": Target(
        LINUX, "x86_64", "x86_64-linux-gnu.2.28", "x86-64-linux", _X86, rb"\x7fELF.{14}\x3e\0"
    ),
    "aarch64": Target(
        LINUX,
        "aarch64",
        "aarch64-linux-gnu.2.28",
        "arm-64-linux",
        _ARM,
        rb"\x7fELF.{14}\xb7\0",
        "signed",
    ),
    "windows": Target(WINDOWS, "x86_64", "x86_64-windows-gnu", "x86-64-windows", _X86, rb"MZ"),
    "macos": Target(
        MACOS, "aarch64", "aarch64-macos.11.0", "arm-64-osx", _ARM, rb"\xcf\xfa\xed\xfe", "signed"
    ),
}
_BROWSERS = "mvp+simd128+bulk_memory+sign_ext+nontrapping_fptoint+mutable_globals"
WASM = Target(
    WEB, "wasm32", "wasm32-freestanding", "wasm-32-wasmrt", _SIMD, rb"\0asm", None, _BROWSERS
)
_MACHINES = {"AMD64": "x86_64", "arm64": "aarch64"}  # as Windows and macOS name them


def is_host(target: Target) -> bool:
    machine = _MACHINES.get(platform.machine(), platform.machine())
    return (sys.platform, machine) == (target.system.platform, target.machine)


def host_target() -> Target:
    if found := next(filter(is_host, TARGETS.values()), None):
        return found
    known = ", ".join(target.describe() for target in TARGETS.values())
    raise PoluError(f"native files are built and run only on {known}")


def chosen_target(name: str | None) -> Target:
    return TARGETS[name] if name else host_target()
