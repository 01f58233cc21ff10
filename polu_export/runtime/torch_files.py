"""torch modules and files as a `Runner`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from polu_export.errors import PoluError
from polu_export.formats.pt2 import load_pt2
from polu_export.formats.torchscript import load_torchscript
from polu_export.util.arrays import Floats, Runner
from polu_export.util.quiet import quiet

_CHUNK_VALUES = 16 * 3 * 32 * 32


def torch_runner(
    module: Callable[[torch.Tensor], object], chunk: int | None = None, threads: int | None = None
) -> Runner:
    if threads:
        torch.set_num_threads(threads)

    def run_chunk(x: Floats) -> Floats:
        logits = module(torch.tensor(x))  # A copy: the network may work in place.
        if not isinstance(logits, torch.Tensor):
            raise PoluError(
                f"the network gives a {type(logits).__name__}, not one tensor of logits"
            )
        return logits.numpy()

    @torch.no_grad()
    def run(batch: Floats) -> Floats:
        size = chunk or max(2, _CHUNK_VALUES // batch[0].size)
        return np.concatenate([run_chunk(batch[i : i + size]) for i in range(0, len(batch), size)])

    return run


def open_torch_file(path: Path, threads: int | None) -> Runner:
    with quiet():
        module = load_pt2(path).module() if path.suffix == ".pt2" else load_torchscript(path)
    return torch_runner(module, threads=threads)
