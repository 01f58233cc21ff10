"""Rebuilding a float graph in int8, node by node."""

from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir
from onnxscript import TapeBuilder

from polu_export.compiler.calibrate import Range
from polu_export.compiler.fast import make_fast
from polu_export.compiler.int8.convolution import convolve
from polu_export.compiler.int8.operators import activation_of, is_rectifier
from polu_export.compiler.int8.tables import look_up
from polu_export.compiler.int8.values import Values
from polu_export.compiler.quantization import Quantization
from polu_export.graph.layers import LAYERS_KEY, Layer, decode_layers, encode_layers
from polu_export.graph.tools import item_shape, set_input_shape, tidy


def build_int8(
    model: ir.Model,
    ranges: dict[str, Range],
    layers: Collection[str],
    compact: bool = False,
    free_input: ir.Shape | None = None,
) -> ir.Model:
    """A copy of `model` with the linear layers named in `layers` in int8.

    With `free_input`, the sizes in `model` are only an example, and the copy takes that shape.
    """
    model, builder = model.clone(), _Builder(Values(ranges), layers, free_input is None)
    for node in list(model.graph):
        builder.convert(op := TapeBuilder(), node)
        if op.nodes:
            node.prepend(op.nodes)
    listed = builder.describe(decode_layers(model.metadata_props[LAYERS_KEY]))
    model.metadata_props[LAYERS_KEY] = encode_layers(listed)
    tidy(model)
    if free_input is not None:
        set_input_shape(model, free_input)
    return make_fast(model, compact)


class _Builder:
    """Adds int8 nodes beside the float ones, which are then left without a consumer."""

    def __init__(self, values: Values, layers: Collection[str], fixed_size: bool) -> None:
        self.values, self.layers, self.fixed_size = values, layers, fixed_size
        self.exact: set[str] = set()

    def convert(self, op: Any, node: ir.Node) -> None:
        values, x, y = self.values, node.inputs[0], node.outputs[0]
        if x and y.name in self.layers:
            self._linear(op, node, x, y)
        elif x and activation_of(node) and self._wants_table(x, y):
            self._activation(op, node, x, y)
        elif x and node.op_type == "MaxPool" and values.comes_as_codes(x) and not node.outputs[1:]:
            pooled = op.MaxPool(values.quantized[x].codes, **node.attributes)
            values.replace_by_codes(y, pooled, values.quantized[x].quantization)
        else:
            for i, value in enumerate(node.inputs):
                if value in values.replaced:
                    node.replace_input_with(i, values.as_float(op, value))

    def describe(self, layers: list[Layer]) -> list[Layer]:
        fields = {
            value.name: {
                "codes": found.codes.name,
                "scale": tuple(found.quantization.scale.tolist()),
                "offset": tuple(found.quantization.offset.tolist()),
            }
            for value, found in self.values.quantized.items()
        }
        return [
            msgspec.structs.replace(x, lossy=x.name not in self.exact, **fields.get(x.name, {}))
            for x in layers
        ]

    def _feeds_int8(self, value: ir.Value) -> bool:
        return any(
            node.outputs[0].name in self.layers
            or (node.op_type == "MaxPool" and self._feeds_int8(node.outputs[0]))
            for node in value.consumers()
        )

    def _reaches_table(self, node: ir.Node) -> bool:
        """Directly, or through a pool or a sum. A rectifier needs no table."""
        if node.op_type in ("MaxPool", "Add"):
            return any(map(self._reaches_table, node.outputs[0].consumers()))
        return bool(activation_of(node)) and not is_rectifier(node)

    def _wants_table(self, x: ir.Value, y: ir.Value) -> bool:
        """After an int8 layer; or after a sum, where quantising is cheaper than a float PoLU."""
        source = x.producer()
        after_sum = source is not None and source.op_type == "Add" and self._feeds_int8(y)
        return not y.is_graph_output() and (self.values.comes_as_codes(x) or after_sum)

    def _linear(self, op: Any, node: ir.Node, x: ir.Value, y: ir.Value) -> None:
        values, consumers = self.values, y.consumers()
        if len(consumers) == 1 and is_rectifier(consumers[0]):  # The codes saturate as it does.
            result = Quantization.uniform(values.range(consumers[0].outputs[0]))
        elif any(self._reaches_table(node) for node in consumers):
            result = Quantization.by_channel(values.range(y))
        else:  # onnxruntime takes five times as long to decode with a scale for each channel.
            result = Quantization.uniform(values.range(y))
        codes = convolve(op, node, values.as_uniform(op, x), result, values.range(x).mean)
        values.replace_by_codes(y, codes, result)

    def _activation(self, op: Any, node: ir.Node, x: ir.Value, y: ir.Value) -> None:
        values, function, shape = self.values, activation_of(node), item_shape(x)
        assert function and shape
        if x not in values.replaced:
            by = Quantization.by_channel(values.range(x))
            if is_rectifier(node):
                by = Quantization.uniform(values.range(y))
            values.add_codes(x, values.quantize(op, x, by), by)
        source = values.quantized[x]
        levels = source.quantization.levels()
        table = np.broadcast_to(function(levels), (256, shape[0]))
        self.exact.add(str(y.name))
        if np.allclose(table, levels, rtol=1e-6, atol=0):
            values.replace_by_codes(y, source.codes, source.quantization)
        elif self._feeds_int8(y):
            uniform = Quantization.uniform(values.range(y))
            codes = look_up(op, uniform.encode(table), source.codes, shape, self.fixed_size)
            values.replace_by_codes(y, codes, uniform)
        else:
            values.replace_by_floats(y, look_up(op, table, source.codes, shape, self.fixed_size))
