"""Running a library for another machine: under qemu, or under Wine."""

import os
import shutil
from pathlib import Path

import numpy as np

from polu_export.compiler.native.toolchain import Toolchain, kept_folder, run_tool
from polu_export.errors import PoluError
from polu_export.package.contract import Contract
from polu_export.package.targets import LINUX, WINDOWS, Target
from polu_export.util.arrays import Array, Floats

_SLOW_INPUTS = 3  # qemu translates each instruction, and Wine does not.
# Without these, a new prefix would offer to download .NET and a browser, and would add menus.
_WINE = {
    "WINEDLLOVERRIDES": "mscoree=;mshtml=;winemenubuilder.exe=;winedbg.exe=",
    "WINEDEBUG": "-all",
}


def find_emulator(target: Target) -> list[str]:
    """The start of a command that runs one of the target's programs."""
    needs, machine = f"a library for {target.describe()} must be verified", target.machine
    if target.system is WINDOWS:
        if not (found := shutil.which("wine") or shutil.which("wine64")):
            raise PoluError(f"{needs} under Wine: install it (on Debian, wine and wine64)")
        return [found]
    if target.system is not LINUX:
        raise PoluError(f"{needs}, and nothing here can run it: export on such a machine")
    found = shutil.which(f"qemu-{machine}") or shutil.which(f"qemu-{machine}-static")
    root = os.environ.get("QEMU_LD_PREFIX") or f"/usr/{machine}-linux-gnu"
    if not (found and Path(root).is_dir()):
        libc = {"aarch64": "arm64", "x86_64": "amd64"}[machine]
        raise PoluError(
            f"{needs} under qemu-{machine}, with that machine's C library in {root} or in "
            f"QEMU_LD_PREFIX: install both (on Debian, qemu-user and libc6-{libc}-cross)"
        )
    return [found, "-L", root, "-E", "LD_LIBRARY_PATH=."]


def emulator_settings(target: Target, scratch: Path) -> dict[str, str]:
    """The environment for that command. The user's own Wine prefix is left alone."""
    if target.system is not WINDOWS:
        return dict(os.environ)
    own = {"WINEPREFIX": str(kept_folder("wine", scratch)), "DISPLAY": "", "WAYLAND_DISPLAY": ""}
    return os.environ | _WINE | own


def emulate(
    tools: Toolchain, name: str, in_integers: bool, contract: Contract, batch: Array
) -> Floats:
    """For each variant of the library `name`, its outputs for as many inputs as it can afford."""
    target, folder, system = tools.target, tools.folder, tools.target.system
    batch = batch if system is WINDOWS else batch[:_SLOW_INPUTS]
    linked = str(Path(name).with_suffix(system.import_suffix or system.suffix))
    tools.zig("-O2", "-g0", "-c", "pipe.c", "-o", "pipe.o")
    tools.zig("-O2", "-s", "pipe.o", linked, *system.program, "-o", "pipe.exe")
    (inputs := folder / "inputs.bin").write_bytes(batch.tobytes())
    command, outputs = [*find_emulator(target), "./pipe.exe"], folder / "outputs.bin"
    found = []
    for variant in target.variants_for(in_integers):
        settings = emulator_settings(target, folder) | {"POLU_NATIVE_CPU": variant.name}
        with inputs.open("rb") as given, outputs.open("wb") as made:
            run_tool(name, command, cwd=folder, env=settings, stdin=given, stdout=made)
        found.append(np.fromfile(outputs, np.float32).reshape(len(batch), *contract.output_shape))
    return np.stack(found)
