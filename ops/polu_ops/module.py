"""PoLU as a torch module."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from polu_ops import Variant, negative_sign
from polu_ops.functional import polu

# A power of two, so that the floor survives a cast to float16 or bfloat16.
MIN_EXPONENT = 2.0**-10
# Even the "exact" slope is bounded, so that a subnormal input cannot give an infinite gradient.
_LARGEST_SLOPE = 1e18


torch.fx.wrap("polu")  # Its choice of form must stay a call in a traced graph.


class PoLU(nn.Module):
    """x for x >= 0; below zero, -|x|^a (`signed`) or +|x|^a (`mirrored`).

    Args:
        channels: One exponent for each channel, or 1 to share one.
        exponent: The exponent to start from.
        variant: Recorded in the state dict. Loading the other variant's weights is an error.
        learnable: False keeps the exponent fixed.
        max_slope: Cap on the size of d/dx in the backward pass; None for the exact gradient.
        axis: The channels' axis: 1 after a convolution, -1 in a transformer.
        scale: With a scale s, the layer is PoLU(s x) / s, which nears ReLU as s grows. It is
            learned, and one for the layer, so that int8 can still give all channels one range.
    """

    mirrored: Tensor

    def __init__(
        self,
        channels: int = 1,
        exponent: float = 0.5,
        *,
        variant: Variant = "signed",
        learnable: bool = True,
        max_slope: float | None = 4.0,
        axis: int = 1,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        if channels < 1:
            raise ValueError(f"channels must be at least 1, not {channels}")
        if not MIN_EXPONENT <= exponent < math.inf:
            raise ValueError(f"exponent must be finite and at least 2**-10, not {exponent}")
        if max_slope is not None and not max_slope > 0:
            raise ValueError(f"max_slope must be above 0, not {max_slope}")
        if scale is not None and not 0 < scale < math.inf:
            raise ValueError(f"scale must be finite and above 0, not {scale}")
        self.variant, self.axis = variant, axis
        self.sign = negative_sign(variant)
        self.max_slope = _LARGEST_SLOPE if max_slope is None else float(max_slope)
        self.floor = MIN_EXPONENT  # TorchScript cannot read a global.
        start = torch.full((channels,), float(exponent))
        if learnable:
            self.raw_exponent = nn.Parameter(start)
        else:
            self.register_buffer("raw_exponent", start)
        self.log_scale = None if scale is None else nn.Parameter(torch.tensor([math.log(scale)]))
        self.register_buffer("mirrored", torch.tensor(variant == "mirrored", dtype=torch.uint8))

    @property
    def exponent(self) -> Tensor:
        """The exponents in use: above 0, wherever an optimiser has pushed `raw_exponent`."""
        raw = self.raw_exponent
        # The gradient passes through the floor, so an exponent that reached it can come back.
        return raw.detach().clamp(min=self.floor) + (raw - raw.detach())

    def forward(self, x: Tensor) -> Tensor:
        return polu(x, self.exponent, self.log_scale, self.axis, self.sign, self.max_slope)

    def project(self) -> None:
        """Lift `raw_exponent` to the floor. This never changes the output."""
        self.raw_exponent.data.clamp_(min=self.floor)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:  # Tracers ask with keep_vars, and must see no mutation.
            self.project()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        errors: list[str] = args[-1]
        mirrored = state_dict.get(prefix + "mirrored")
        exponent = state_dict.get(prefix + "raw_exponent")
        if mirrored is not None and bool(mirrored) != (self.variant == "mirrored"):
            errors.append(
                f"{prefix[:-1]} is {self.variant} PoLU but was saved as the other variant"
            )
        elif exponent is not None and bool((exponent < self.floor).any()):
            errors.append(
                f"{prefix}raw_exponent holds {float(exponent.min()):g}: "
                "an exponent must be above 0 (at least 2**-10)"
            )
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{len(self.raw_exponent)}, variant={self.variant!r}, axis={self.axis}"


def polu_layers(network: nn.Module) -> list[PoLU]:
    return [module for module in network.modules() if isinstance(module, PoLU)]
