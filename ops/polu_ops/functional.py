"""PoLU as a torch function, in the form that suits whoever is calling.

Training gets a fused backward pass, tracers get plain operators that keep the cap on the slope,
and inference and ONNX exporters get the fewest operators.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import threshold

_CHUNK = 2**17  # values whose temporaries stay in a CPU's cache
_LN2 = math.log(2)


def polu(
    x: Tensor, exponent: Tensor, log_scale: Tensor | None, axis: int, sign: float, max_slope: float
) -> Tensor:
    """PoLU(s x) / s, where `exponent` follows `axis`. No cap is `inf`."""
    # Not `[1] * n`: from TorchScript, torch's ONNX exporter makes that a product of numbers.
    exponent = exponent.reshape([-1, 1, 1, 1, 1, 1, 1, 1][: x.dim() - axis % x.dim()])
    capped = True
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        if _is_training():
            return _trainable(x, exponent, log_scale, sign, max_slope)
        capped = _is_recorded()
    if log_scale is not None and log_scale.element_size() < 4:
        log_scale = log_scale.float()  # The scale itself may not fit in float16.
    scaled = x if log_scale is None else x * log_scale.exp()
    if capped and max_slope < float("inf"):
        y = _with_cap(scaled, exponent, sign, max_slope)
    else:
        power = torch.relu(-scaled).pow(exponent)
        y = torch.relu(scaled) + power if sign > 0 else torch.relu(scaled) - power
    return (y if log_scale is None else y * (-log_scale).exp()).to(x.dtype)


def _is_traced() -> bool:
    # Not `is_exporting()`, which torch 2.11 makes true under `torch.compile` as well.
    return torch.jit.is_tracing() or torch.compiler._is_exporting_flag  # type: ignore[attr-defined, no-untyped-call]


def _is_recorded() -> bool:
    """Whether a tracer or a transform is making a copy of this call that may be trained."""
    if _is_traced():
        return not torch.onnx.is_in_onnx_export()
    return torch._C._are_functorch_transforms_active()


def _is_training() -> bool:
    return torch.is_grad_enabled() and not _is_traced() and not _is_recorded()


def _with_cap(x: Tensor, exponent: Tensor, sign: float, max_slope: float) -> Tensor:
    """Where the power is too steep, a term that is always zero carries the gradient instead."""
    fixed = exponent.detach()
    edge = (max_slope / fixed).pow((fixed - 1).reciprocal())
    lowest, highest = torch.where(fixed < 1, edge, 0.0), torch.where(fixed < 1, 3e38, edge)
    size = torch.where(x < 0, -x, 1.0)
    steep = torch.logical_or(size < lowest, size > highest)
    line = torch.where(steep, size.clamp(max=6e4), 0.0)
    power = torch.where(steep, size.detach(), size).pow(exponent)
    return torch.where(x < 0, sign * (power + max_slope * (line - line.detach())), x)


@torch.jit.unused
def _trainable(
    x: Tensor, exponent: Tensor, log_scale: Tensor | None, sign: float, max_slope: float
) -> Tensor:
    log_gain = None if log_scale is None else (exponent - 1) * (log_scale / _LN2)
    cap = min(max_slope, torch.finfo(x.dtype).max)
    result: Tensor = _Fused.apply(x, exponent, log_gain, sign, cap)  # type: ignore[no-untyped-call]
    return result


def _below_zero(values: Tensor, negated: Tensor) -> Tensor:
    """`values` where x < 0, and 0 elsewhere. On a CPU this is many times faster than `where`."""
    kept: Tensor = torch.ops.aten.threshold_backward(values, negated, 0)
    return kept


def _power(x: Tensor, exponent: Tensor, log_gain: Tensor | None) -> tuple[Tensor, ...]:
    """-x, |x|, log2|x| and the negative branch's size, in at least float32; |x| is 1 above zero.

    Logarithms have base 2, since on a CPU `exp2` takes a third of the time of `exp`.
    """
    negated = -x.to(torch.promote_types(x.dtype, torch.float32))
    size = threshold(negated, 0, 1)
    log_size = size.log2()
    scaled = (
        log_size * exponent if log_gain is None else torch.addcmul(log_gain, log_size, exponent)
    )
    return negated, size, log_size, scaled.exp2_()


def _chunks(exponent: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    x = tensors[0]
    if torch.compiler.is_compiling() or x.device.type != "cpu" or x.dim() <= exponent.dim():
        return iter([tensors])
    rows = max(1, _CHUNK * len(x) // max(1, x.numel()))
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


class _Fused(torch.autograd.Function):
    """Saves only the input, and caps the slope on the way back."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, exponent: Tensor, log_gain: Tensor | None, sign: float, cap: float
    ) -> Tensor:
        ctx.save_for_backward(x, exponent, log_gain)
        ctx.sign, ctx.cap = sign, cap
        parts = []
        for (part,) in _chunks(exponent, x):
            negated, _, _, power = _power(part, exponent, log_gain)
            # Not in place: compiled by torch 2.11, such a result would pass no gradient back.
            parts.append(part.relu().add(_below_zero(power, negated).to(x.dtype), alpha=sign))
        return torch.cat(parts) if parts[1:] else parts[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, exponent, log_gain = ctx.saved_tensors
        parts = []
        by_exponent: Any = 0
        by_gain: Any = 0
        for part, given in _chunks(exponent, x, grad):
            negated, size, log_size, power = _power(part, exponent, log_gain)
            given = given.to(size.dtype)
            below = _below_zero(given, negated)
            slope = (power * exponent / size).clamp(max=ctx.cap)
            parts.append(torch.addcmul(given - below, below, slope, value=-ctx.sign).to(grad.dtype))
            by_log = power * below
            if ctx.needs_input_grad[1]:
                by_exponent += (by_log * log_size).sum_to_size(exponent.shape)
            if ctx.needs_input_grad[2]:
                by_gain += by_log.sum_to_size(log_gain.shape)
        sums = zip((by_exponent, by_gain), ctx.needs_input_grad[1:3], strict=True)
        by_x = torch.cat(parts) if parts[1:] else parts[0]
        factor = ctx.sign * _LN2
        return by_x, *(total * factor if needed else None for total, needed in sums), None, None
