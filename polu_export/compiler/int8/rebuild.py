"""Rebuilding a float graph in int8, node by node."""

from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir
from onnxscript import TapeBuilder

from polu_export.compiler.calibrate import Range
from polu_export.compiler.fast import LOWERING
from polu_export.compiler.int8.convolution import convolve
from polu_export.compiler.int8.operators import activation_of
from polu_export.compiler.int8.tables import look_up
from polu_export.compiler.int8.values import Values
from polu_export.compiler.quantization import Quantization
from polu_export.graph.layers import LAYERS_KEY, Layer, decode_layers, encode_layers
from polu_export.graph.rules import transformed
from polu_export.graph.tools import item_shape, tidy


def build_int8(model: ir.Model, ranges: dict[str, Range], layers: Collection[str]) -> ir.Model:
    """A copy of `model` with the linear layers named in `layers` in int8."""
    model, builder = model.clone(), _Builder(Values(ranges), layers)
    for node in list(model.graph):
        builder.convert(op := TapeBuilder(), node)
        if op.nodes:
            node.prepend(op.nodes)
    listed = builder.describe(decode_layers(model.metadata_props[LAYERS_KEY]))
    model.metadata_props[LAYERS_KEY] = encode_layers(listed)
    return transformed(model, [tidy, LOWERING])


class _Builder:
    """Adds int8 nodes beside the float ones, which are then left without a consumer."""

    def __init__(self, values: Values, layers: Collection[str]) -> None:
        self.values, self.layers = values, layers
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

    def _wants_table(self, x: ir.Value, y: ir.Value) -> bool:
        """After an int8 layer; or after a sum, where quantising is cheaper than a float PoLU."""
        source = x.producer()
        after_sum = source is not None and source.op_type == "Add" and self._feeds_int8(y)
        return not y.is_graph_output() and (self.values.comes_as_codes(x) or after_sum)

    def _linear(self, op: Any, node: ir.Node, x: ir.Value, y: ir.Value) -> None:
        values, consumers = self.values, y.consumers()
        if [c.op_type for c in consumers] == ["Relu"]:  # Saturating at code 0 is the ReLU.
            result = Quantization.uniform(values.range(consumers[0].outputs[0]))
        else:
            result = Quantization.by_channel(values.range(y))
        codes = convolve(op, node, values.as_uniform(op, x), result, values.range(x).mean)
        values.replace_by_codes(y, codes, result)

    def _activation(self, op: Any, node: ir.Node, x: ir.Value, y: ir.Value) -> None:
        values, function, shape = self.values, activation_of(node), item_shape(x)
        assert function and shape
        if x not in values.replaced:
            by_channel = Quantization.by_channel(values.range(x))
            values.add_codes(x, values.quantize(op, x, by_channel), by_channel)
        source = values.quantized[x]
        levels = source.quantization.levels()
        table = np.broadcast_to(function(levels), (256, shape[0]))
        self.exact.add(str(y.name))
        if (table == levels).all():
            values.replace_by_codes(y, source.codes, source.quantization)
        elif self._feeds_int8(y):
            uniform = Quantization.uniform(values.range(y))
            codes = look_up(op, uniform.encode(table), source.codes, shape)
            values.replace_by_codes(y, codes, uniform)
        else:
            values.replace_by_floats(y, look_up(op, table, source.codes, shape))
