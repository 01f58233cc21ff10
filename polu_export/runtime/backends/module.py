"""A torch module. torch's thread count is the whole process's, so it is left as it is."""

from collections.abc import Callable, Mapping, Sequence

import torch

from polu_export.util.arrays import INPUT, OUTPUT, Array


class Module:
    def __init__(self, module: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._module = module

    @torch.no_grad()
    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        # A copy: the network may work in place.
        return {OUTPUT: self._module(torch.tensor(inputs[INPUT])).numpy()}

    def close(self) -> None:
        """It holds nothing but memory."""
