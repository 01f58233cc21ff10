"""The programs that turn kernels into a library, and the kernels that they have compiled."""

import os
import pickle
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from polu_export.compiler.native.specs import Kernel
from polu_export.errors import PoluError
from polu_export.package.targets import Target, Variant, host_target
from polu_export.util.machine import usable_cores

_KERNELS_PER_PROCESS = 3  # Fewer do not repay its start.


def find_compiler(target: Target) -> list[str]:
    if target == host_target():
        command, package = shlex.split(os.environ.get("CC") or "cc"), "gcc"
    else:
        name = target.machine
        command, package = [f"{name}-linux-gnu-gcc"], f"gcc-{name.replace('_', '-')}-linux-gnu"
    if not shutil.which(command[0]):
        raise PoluError(
            f"--native needs a C compiler as its linker, and {command[0]} is not installed: "
            f"install one (on Debian, {package})"
        )
    return command


def run_tool(
    command: Sequence[str | Path], folder: Path | None = None, given: bytes = b"", name: str = ""
) -> bytes:
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().splitlines()[-3:]
        name = name or Path(command[0]).name
        raise PoluError(f"{name} failed ({done.returncode}): {' '.join(said)}")
    return done.stdout


class Toolchain:
    """Compiles each distinct kernel once, into `folder`."""

    def __init__(self, target: Target, folder: Path) -> None:
        self.target, self.folder, self.cc = target, folder, find_compiler(target)
        self._names: dict[tuple[Kernel, Variant], str] = {}

    def compile(self, kernels: Iterable[Kernel]) -> list[list[str]]:
        """For each kernel, the name of each variant's function and of its object file."""
        wanted = [[(kernel, variant) for variant in self.target.variants] for kernel in kernels]
        jobs = []
        for key in sorted((key for row in wanted for key in row), key=lambda key: key[1].name):
            if key not in self._names:
                self._names[key] = f"kernel{len(self._names)}_{key[1].name}"
                jobs.append((key[0], self._names[key], key[1], self.folder, self.cc))
        count = min(usable_cores(), -(-len(jobs) // _KERNELS_PER_PROCESS))
        # The working folder must not lend its modules, and this process's path must hold ours.
        start = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_module"
        worker = [sys.executable, "-P", "-c", f"{start}('{__package__}.kernels', None, '__main__')"]
        shares = [pickle.dumps(jobs[i::count]) for i in range(count)]
        with ThreadPoolExecutor(max(1, count)) as pool:
            list(pool.map(lambda share: run_tool(worker, None, share, "compiling"), shares))
        return [[self._names[key] for key in row] for row in wanted]
