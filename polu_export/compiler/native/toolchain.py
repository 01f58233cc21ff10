"""The programs that turn kernels into a library, and the kernels that they have compiled."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from polu_export.compiler.native.specs import Kernel
from polu_export.errors import PoluError
from polu_export.package.targets import Target, Variant
from polu_export.util.files import cache_folder
from polu_export.util.machine import usable_cores

_KERNELS_PER_PROCESS = 3  # Fewer do not repay its start.


def run_tool(name: str, command: Sequence[str], **options: Any) -> None:
    options.setdefault("stdout", subprocess.DEVNULL)
    # A pipe would be held open by the servers that Wine leaves running for a while.
    with tempfile.TemporaryFile() as errors:
        if code := subprocess.run(command, stderr=errors, **options).returncode:
            errors.seek(0)
            said = errors.read().decode(errors="replace").strip().splitlines()[-3:]
            raise PoluError(f"{name} failed ({code}): {' '.join(said)}")


def kept_folder(name: str, otherwise: Path) -> Path:
    """For what a tool makes only once, if the user's cache can be written."""
    with suppress(OSError, RuntimeError):  # A user may have no home.
        (folder := cache_folder() / name).mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return otherwise / name


@dataclass(frozen=True)
class Zig:
    """Its C compiler and linker, at work in `folder`."""

    target: Target
    folder: Path

    def __call__(self, *arguments: str) -> None:
        # The local cache is given the weights, so it must not outlive the folder.
        caches = {
            "ZIG_GLOBAL_CACHE_DIR": str(kept_folder("zig", self.folder)),
            "ZIG_LOCAL_CACHE_DIR": str(self.folder / "zig-local"),
        }
        machine = "-target", self.target.triple, f"-mcpu={self.target.cpu}"
        command = [str(files("ziglang") / "zig"), "cc", *machine, *arguments]
        run_tool("zig", command, cwd=self.folder, env=os.environ | caches)


class Toolchain:
    """Compiles each distinct kernel once, into a folder that lasts as long as it does."""

    def __init__(self, target: Target) -> None:
        self.target, self.folder = target, Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.zig = Zig(target, self.folder)
        self._names: dict[tuple[Kernel, str], str] = {}

    def compile(self, kernels: Iterable[Kernel], variants: Sequence[Variant]) -> list[list[str]]:
        """For each kernel, the name of each variant's function and of its object file."""
        rows, jobs = [], []
        for kernel in kernels:
            keys = [(kernel, v.form(kernel.core.precision.pack > 1).features) for v in variants]
            for key, variant in zip(keys, variants, strict=True):
                if key not in self._names:
                    self._names[key] = f"kernel{len(self._names)}"
                    jobs.append((kernel, self._names[key], variant, self.zig))
            rows.append([self._names[key] for key in keys])
        jobs.sort(key=lambda job: job[2].name)  # Each process gets its share of the slower ones.
        count = min(usable_cores(), -(-len(jobs) // _KERNELS_PER_PROCESS))
        # The working folder must not lend its modules, and this process's path must hold ours.
        start = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_module"
        worker = [sys.executable, "-P", "-c", f"{start}('{__package__}.kernels', None, '__main__')"]
        shares = [pickle.dumps(jobs[i::count]) for i in range(count)]
        with ThreadPoolExecutor(max(1, count)) as pool:
            list(pool.map(lambda share: run_tool("compiling", worker, input=share), shares))
        return rows
