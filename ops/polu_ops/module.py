"""PoLU as a torch module."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from polu_ops import Variant, negative_sign

# A power of two, so that the floor survives a cast to float16 or bfloat16.
MIN_EXPONENT = 2.0**-10
# Even the "exact" slope is bounded, so that a subnormal input cannot give an infinite gradient.
_LARGEST_SLOPE = 1e18


def _log_size(x: Tensor) -> Tensor:
    """ln|x| for negative x and 0 elsewhere, in at least float32."""
    return torch.where(x < 0, -x, 1.0).to(torch.promote_types(x.dtype, torch.float32)).log()


class _PoLU(torch.autograd.Function):
    """Saves only the input, and caps the slope on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, exponent: Tensor, sign: float, max_slope: float) -> Tensor:
        ctx.save_for_backward(x, exponent)
        ctx.sign, ctx.max_slope = sign, min(max_slope, torch.finfo(x.dtype).max)
        power = _log_size(x).mul_(exponent).exp_().mul_(sign)
        return torch.where(x < 0, power.to(x.dtype), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, exponent = ctx.saved_tensors
        log_size = _log_size(x)
        power = (log_size * exponent).exp_()
        slope = (power * exponent).div_(x).abs_().clamp_(max=ctx.max_slope).mul_(-ctx.sign)
        by_x = torch.where(x < 0, slope.mul_(grad).to(grad.dtype), grad)
        if not ctx.needs_input_grad[1]:
            return by_x, None, None, None
        by_exponent = log_size.mul_(power).mul_(grad).sum_to_size(exponent.shape) * ctx.sign
        return by_x, by_exponent, None, None


class PoLU(nn.Module):
    """x for x >= 0; below zero, -|x|^a (`signed`) or +|x|^a (`mirrored`).

    Args:
        channels: One exponent for each channel of axis 1, or 1 to share one.
        exponent: The exponent to start from.
        variant: Recorded in the state dict. Loading the other variant's weights is an error.
        learnable: False keeps the exponent fixed.
        max_slope: Cap on the size of d/dx in the backward pass; None for the exact gradient.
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
    ) -> None:
        super().__init__()
        if channels < 1:
            raise ValueError(f"channels must be at least 1, not {channels}")
        if not MIN_EXPONENT <= exponent < math.inf:
            raise ValueError(f"exponent must be finite and at least 2**-10, not {exponent}")
        if max_slope is not None and not max_slope > 0:
            raise ValueError(f"max_slope must be above 0, not {max_slope}")
        self.variant = variant
        self.sign = negative_sign(variant)
        self.max_slope = _LARGEST_SLOPE if max_slope is None else float(max_slope)
        self.floor = MIN_EXPONENT  # TorchScript cannot read a global.
        start = torch.full((channels,), float(exponent))
        if learnable:
            self.raw_exponent = nn.Parameter(start)
        else:
            self.register_buffer("raw_exponent", start)
        self.register_buffer("mirrored", torch.tensor(variant == "mirrored", dtype=torch.uint8))

    @property
    def exponent(self) -> Tensor:
        """The exponents in use: above 0, wherever an optimiser has pushed `raw_exponent`."""
        raw = self.raw_exponent
        # The gradient passes through the floor, so an exponent that reached it can come back.
        return raw.detach().clamp(min=self.floor) + (raw - raw.detach())

    def forward(self, x: Tensor) -> Tensor:
        shape = [-1] + [1] * (x.dim() - 2)
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if _needs_backward():
                return self._with_backward(x, self.exponent.reshape(shape))
        exponent = self.raw_exponent.clamp(min=self.floor).reshape(shape)
        power = torch.relu(-x).pow(exponent).to(x.dtype)
        return torch.relu(x) + power if self.sign > 0 else torch.relu(x) - power

    @torch.jit.unused
    def _with_backward(self, x: Tensor, exponent: Tensor) -> Tensor:
        result: Tensor = _PoLU.apply(x, exponent, self.sign, self.max_slope)  # type: ignore[no-untyped-call]
        return result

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
        return f"{len(self.raw_exponent)}, variant={self.variant!r}"


def _needs_backward() -> bool:
    """False in inference and under exporters, which must see plain operators."""
    exporting = torch.jit.is_tracing() or torch.compiler.is_exporting()  # type: ignore[attr-defined, no-untyped-call]
    return torch.is_grad_enabled() and not exporting
