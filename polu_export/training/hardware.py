"""Where a run computes: device, precision, compiler and fellow processes."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from polu_export.errors import PoluError

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16: bool
    can_compile: bool
    rank: int = 0
    processes: int = 1

    def from_leader(self, value: T) -> T:
        """The first process's `value`, in every process."""
        box = [value]
        if self.processes > 1:
            dist.broadcast_object_list(box)
        return box[0]


@contextmanager
def claim_hardware(device: str = "auto") -> Iterator[Hardware]:
    """Pick the device and, under `torchrun`, join the other processes."""
    if device == "cuda" and not torch.cuda.is_available():
        raise PoluError("--device cuda was asked for, but torch sees no GPU")
    gpu = device != "cpu" and torch.cuda.is_available()
    chosen = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if gpu else "cpu")
    if gpu:
        major = torch.cuda.get_device_capability(chosen)[0]
        bfloat16, supported = major >= 8, major >= 7 and find_spec("triton") is not None
    else:
        bfloat16, supported = torch.cpu._is_avx512_bf16_supported(), True
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    can_compile = supported and headers and shutil.which(os.environ.get("CXX", "g++")) is not None
    with ExitStack() as stack:  # The caller gets its random state and its device back.
        stack.enter_context(torch.random.fork_rng([chosen] if gpu else []))
        if gpu:
            stack.enter_context(torch.cuda.device(chosen))
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True))
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield Hardware(chosen, bfloat16, can_compile)
            return
        dist.init_process_group("nccl" if gpu else "gloo")
        stack.callback(dist.destroy_process_group)
        yield Hardware(chosen, bfloat16, can_compile, dist.get_rank(), dist.get_world_size())
