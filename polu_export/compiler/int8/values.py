"""The values of a graph that is being rebuilt in int8, each converted when it is asked for."""

from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.compiler.calibrate import Range
from polu_export.compiler.quantization import Quantization, Quantized
from polu_export.graph.tools import literal
from polu_export.util.arrays import per_channel


class Values:
    """Whatever cannot take codes gets floats, so any graph works."""

    def __init__(self, ranges: dict[str, Range]) -> None:
        self.ranges = ranges
        self.quantized: dict[ir.Value, Quantized] = {}
        self.replaced: set[ir.Value] = set()  # whose float node is no longer computed
        self._floats: dict[ir.Value, ir.Value] = {}

    def range(self, value: ir.Value) -> Range:
        return self.ranges[str(value.name)]

    def comes_as_codes(self, value: ir.Value) -> bool:
        """A table of floats also replaces its value, but leaves no codes."""
        return value in self.replaced and value in self.quantized

    def add_codes(self, value: ir.Value, codes: ir.Value, quantization: Quantization) -> None:
        codes.name = codes.name or f"{value.name}@int8"
        self.quantized[value] = Quantized(codes, quantization)

    def replace_by_codes(self, value: ir.Value, codes: ir.Value, by: Quantization) -> None:
        self.add_codes(value, codes, by)
        self.replaced.add(value)

    def replace_by_floats(self, value: ir.Value, floats: ir.Value) -> None:
        floats.name, self._floats[value] = value.name, floats
        self.replaced.add(value)

    def quantize(self, op: Any, x: ir.Value, quantization: Quantization) -> Any:
        rank, x = len(x.shape or ()), self.as_float(op, x)
        if quantization.is_uniform:
            return op.QuantizeLinear(x, *quantization.literals(op))
        scaled = op.Mul(x, literal(op, per_channel(1 / quantization.scale, rank)))
        shifted = op.Add(scaled, literal(op, per_channel(quantization.offset, rank)))
        return op.QuantizeLinear(shifted, literal(op, 1), literal(op, 0, np.uint8))

    def as_uniform(self, op: Any, x: ir.Value) -> Quantized:
        if x in self.quantized and self.quantized[x].quantization.is_uniform:
            return self.quantized[x]
        quantization = Quantization.uniform(self.range(x))
        return Quantized(self.quantize(op, x, quantization), quantization)

    def as_float(self, op: Any, x: ir.Value) -> ir.Value:
        if x in self.replaced and x not in self._floats:
            codes, by = self.quantized[x].codes, self.quantized[x].quantization
            if by.is_uniform:
                self.replace_by_floats(x, op.DequantizeLinear(codes, *by.literals(op)))
            else:
                scale, offset = (per_channel(v, len(x.shape or ())) for v in (by.scale, by.offset))
                centred = op.Sub(op.Cast(codes, to=ir.DataType.FLOAT), literal(op, offset))
                self.replace_by_floats(x, op.Mul(centred, literal(op, scale)))
        return self._floats.get(x, x)
