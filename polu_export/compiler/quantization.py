"""How real numbers become 8-bit codes, and how kernels are rounded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.compiler.calibrate import Range
from polu_export.graph.tools import literal
from polu_export.util.arrays import Array, per_channel

# x86 without VNNI adds two byte products in 16 bits, and saturates. 2 * 255 * 64 just fits.
MAX_WEIGHT = 64
_SMALLEST_SPAN = 1e-6


@dataclass(frozen=True)
class Quantization:
    """A code stands for (code - offset) * scale. Both hold one value, or one per channel."""

    scale: Array
    offset: Array

    @classmethod
    def uniform(cls, seen: Range) -> "Quantization":
        """One scale for the tensor, with zero exact, as a convolution's padded input needs."""
        low, high = min(float(seen.low.min()), 0), max(float(seen.high.max()), 0)
        scale = np.array([max(high - low, _SMALLEST_SPAN) / 255], np.float32)
        return cls(scale, np.rint(-low / scale))

    @classmethod
    def by_channel(cls, seen: Range) -> "Quantization":
        """A scale for each channel, with zero on the edge between two codes.

        PoLU is steepest just below zero. No code then mixes the two sides.
        """
        span = np.maximum(seen.high - seen.low, 1e-3 * np.abs(seen.high) + _SMALLEST_SPAN)
        scale = span.astype(np.float64) / 254
        return cls(scale, np.ceil(-seen.low / scale) - 0.5)

    @property
    def is_uniform(self) -> bool:
        """Whether ONNX's scale and zero point can say it."""
        return len(self.scale) == 1 and float(self.offset[0]).is_integer()

    def literals(self, op: Any) -> tuple[Any, Any]:
        """The scale and the zero point of a uniform quantization."""
        return literal(op, self.scale[0]), literal(op, self.offset[0], np.uint8)

    def levels(self) -> Array:
        """What each code stands for, as [256, channels]."""
        return (np.arange(256)[:, None] - self.offset) * self.scale

    def encode(self, values: Array) -> Array:
        codes: Array = np.rint(values / self.scale + self.offset).clip(0, 255).astype(np.uint8)
        return codes


@dataclass(frozen=True)
class Quantized:
    codes: ir.Value
    quantization: Quantization


def round_kernel(kernel: Array, least_step: Array, coverage: Array) -> tuple[Array, Array]:
    """Integer weights, and the step of each output channel.

    Neighbouring taps see nearly the same pixel, so each tap's rounding error is carried to the
    next one, where it cancels. That fails on a map so small that taps mostly see padding.
    """
    taps = kernel.reshape(*kernel.shape[:2], -1).astype(np.float64)
    step = np.maximum(np.abs(taps).max(axis=(1, 2)) / MAX_WEIGHT, least_step)
    taps /= step[:, None, None]
    carried = np.zeros(taps.shape[:2])
    for i in range(taps.shape[2]):
        wanted = taps[:, :, i] + carried
        taps[:, :, i] = np.rint(wanted).clip(-MAX_WEIGHT, MAX_WEIGHT)
        if coverage.min() > 0.5:
            carried = wanted - taps[:, :, i]
    return taps.reshape(kernel.shape).astype(np.int8), step


def mean_error(kernel: Array, weights: Array, step: Array, coverage: Array, mean: Array) -> Array:
    """What rounded weights add to each output on average. `mean` is each input channel's."""
    mean = mean.reshape(-1, kernel.shape[1])
    mean = mean.repeat(len(kernel) // len(mean), axis=0)  # Each output sees its group.
    error = (weights * per_channel(step, kernel.ndim + 1) - kernel) * coverage
    added: Array = (error.reshape(*kernel.shape[:2], -1).sum(axis=2) * mean).sum(axis=1)
    return added
