"""Running a library for another CPU under qemu."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from polu_export.compiler.native.linking import header, source
from polu_export.compiler.native.toolchain import find_compiler, run_tool
from polu_export.errors import PoluError
from polu_export.package.contract import Contract
from polu_export.package.targets import Target
from polu_export.util.arrays import Array, Floats


def find_emulator(target: Target) -> list[str]:
    machine = target.machine
    found = shutil.which(f"qemu-{machine}") or shutil.which(f"qemu-{machine}-static")
    if not found:
        raise PoluError(
            f"--target {machine} needs qemu-{machine} to verify the library: install it "
            "(on Debian, qemu-user)"
        )
    libc = run_tool([*find_compiler(target), "-print-file-name=libc.so.6"]).decode().strip()
    return [found, "-L", str(Path(libc).resolve().parent.parent)]


def emulate(content: bytes, name: str, contract: Contract, target: Target, batch: Array) -> Floats:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / name).write_bytes(content)
        (folder / "model.h").write_text(header(contract))
        (folder / "pipe.c").write_text(source("pipe.c"))
        run_tool([*find_compiler(target), "pipe.c", name, "-o", "pipe"], folder)
        command = [*find_emulator(target), "-E", "LD_LIBRARY_PATH=.", "./pipe"]
        outputs = run_tool(command, folder, batch.tobytes())
    return np.frombuffer(outputs, np.float32).reshape(len(batch), *contract.output_shape)
