"""The values of a graph that is being rebuilt in int8, each converted when it is asked for."""

from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.compiler.calibrate import Range
from polu_export.compiler.fp16 import halved
from polu_export.compiler.integers import Integers, readers
from polu_export.compiler.quantization import Quantization, Quantized
from polu_export.graph.tools import literal
from polu_export.util.arrays import per_channel


class Values:
    """Whatever cannot take codes gets floats, so any graph works."""

    def __init__(self, integers: Integers) -> None:
        self.integers = integers
        self.quantized: dict[ir.Value, Quantized] = {}
        self.replaced: set[ir.Value] = set()  # whose float node is no longer computed
        self._floats: dict[ir.Value, ir.Value] = {}
        self._inputs: dict[tuple[ir.Value, int], Quantized] = {}

    def range(self, value: ir.Value) -> Range:
        return self.integers.ranges[str(value.name), 1]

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

    def quantize(self, op: Any, x: ir.Value, by: Quantization, axis: int = 1) -> Any:
        rank, x = len(x.shape or ()) if axis == 1 else 2, self.as_float(op, x)
        if by.is_uniform:
            return op.QuantizeLinear(x, *by.literals(op))
        if by.has_zero:
            scaled = op.Mul(x, halved(op, per_channel(by.scale.max() / by.scale, rank)))
            return op.QuantizeLinear(scaled, literal(op, by.scale.max()), by.literals(op)[1])
        scaled = op.Mul(x, literal(op, per_channel(1 / by.scale, rank)))
        shifted = op.Add(scaled, literal(op, per_channel(by.offset, rank)))
        return op.QuantizeLinear(shifted, literal(op, 1), literal(op, 0, np.uint8))

    def as_input(self, op: Any, x: ir.Value, axis: int) -> Quantized:
        """As codes that a product along this axis can take."""
        own = self.quantized.get(x)
        if own and (own.quantization.has_zero if axis == 1 else own.quantization.is_uniform):
            return own
        if (x, axis) not in self._inputs:
            by = self.integers.codes_for((str(x.name), axis), readers(x, axis), free=False)
            self._inputs[x, axis] = Quantized(self.quantize(op, x, by, axis), by)
        return self._inputs[x, axis]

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
