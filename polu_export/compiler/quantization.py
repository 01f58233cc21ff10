"""How real numbers become 8-bit codes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.compiler.calibrate import Range
from polu_export.graph.tools import literal
from polu_export.util.arrays import Array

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
    def balanced(cls, seen: Range, reach: Array) -> "Quantization":
        """One zero, and scales halfway between each channel's range and its weights' `reach`.

        No channel has less room than it needs, and none a coarser step than `uniform` gives it.
        """
        extent = np.maximum(seen.high, -seen.low).astype(np.float64).clip(_SMALLEST_SPAN)
        extent = np.maximum(extent, np.median(extent) / 4)  # A quiet channel may yet wake.
        shares = np.sqrt(extent / np.maximum(reach, 1e-6 * reach.max() + 1e-60))
        shares = (shares * (extent / shares).max() / extent.max()).clip(1e-4, 1)
        # A file holds the reciprocals in float16.
        shares = 1 / (shares.max() / shares).astype(np.float16).astype(np.float64)
        plain = cls.uniform(replace(seen, low=seen.low / shares, high=seen.high / shares))
        return cls(plain.scale * shares, plain.offset)

    @classmethod
    def by_channel(cls, seen: Range) -> "Quantization":
        """A scale for each channel, with zero on the edge between two codes.

        PoLU is steepest just below zero. No code then mixes the two sides.
        """
        span = np.maximum(seen.high - seen.low, 1e-3 * np.abs(seen.high) + _SMALLEST_SPAN)
        scale = span.astype(np.float64) / 254
        return cls(scale, np.ceil(-seen.low / scale) - 0.5)

    @property
    def has_zero(self) -> bool:
        """Whether one code stands for zero in every channel, so that a product can take it."""
        return len(self.offset) == 1 and float(self.offset[0]).is_integer()

    @property
    def is_uniform(self) -> bool:
        """Whether ONNX's scale and zero point can say it."""
        return len(self.scale) == 1 and self.has_zero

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
