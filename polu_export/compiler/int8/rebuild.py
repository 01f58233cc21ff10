"""Rebuilding a float graph in int8, node by node."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir
from onnxscript import TapeBuilder

from polu_export.compiler.fast import make_fast
from polu_export.compiler.fp16 import store_in_half
from polu_export.compiler.int8.operators import activation_of, gives_codes, is_rectifier
from polu_export.compiler.int8.products import convolve, multiply, widen
from polu_export.compiler.int8.tables import look_up
from polu_export.compiler.int8.values import Values
from polu_export.compiler.integers import Integers, readers
from polu_export.compiler.linear import Linear
from polu_export.compiler.quantization import Quantization
from polu_export.compiler.rounding import weight_steps
from polu_export.graph.layers import LAYERS_KEY, Layer, decode_layers, encode_layers
from polu_export.graph.tools import item_shape, literal, reshape, set_input_shape, tidy
from polu_export.util.arrays import Array

_LARGE = 512  # values


def build_int8(
    model: ir.Model,
    integers: Integers,
    layers: Collection[str],
    stored: Collection[str] = (),
    compact: bool = False,
    free_input: ir.Shape | None = None,
) -> tuple[ir.Model, dict[str, Array]]:
    """A copy that computes `layers` in int8, and the most noise that each of them then has.

    The `stored` layers have 8-bit weights and compute in float. With `free_input`, the sizes in
    `model` are only an example, and the copy takes that shape.
    """
    model, builder = model.clone(), _Builder(Values(integers), layers, stored, free_input is None)
    for node in list(model.graph):
        builder.convert(op := TapeBuilder(), node)
        if op.nodes:
            node.prepend(op.nodes)
    _give_output(model.graph, builder.values)
    listed = builder.describe(decode_layers(model.metadata_props[LAYERS_KEY]))
    model.metadata_props[LAYERS_KEY] = encode_layers(listed)
    tidy(model)
    if free_input is not None:
        set_input_shape(model, free_input)
    model = make_fast(model, compact)
    if any(node.op_type == "MatMulInteger" for node in model.graph):
        _shrink(model)
    return model, builder.noise


def _shrink(model: ir.Model) -> None:
    """Beside a transformer's weights in bytes, its embeddings, biases and stated shapes count."""
    store_in_half(model, {"Add"}, _LARGE)
    tidy(model)
    for value in (value for node in model.graph for value in node.outputs):
        if not value.is_graph_output():
            value.type = value.shape = None


def _give_output(graph: ir.Graph, values: Values) -> None:
    """Codes cannot hold NaN, so the output is given the input's sum less itself."""
    op: Any = TapeBuilder()
    x, old = graph.inputs[0], graph.outputs[0]
    rows = op.Flatten(x)
    total = op.ReduceSum(rows, literal(op, [1], np.int64))
    shaped = reshape(op, op.Sub(total, total), -1, *[1] * (len(old.shape or "..") - 1))
    exact, name = values.as_float(op, old), old.name
    exact.name = old.name = f"{name}@finite"
    graph.outputs[0] = guarded = op.Add(exact, shaped)
    guarded.name, guarded.type, guarded.shape = name, old.type, old.shape
    graph.extend(op.nodes)


@dataclass
class _Builder:
    """Adds int8 nodes beside the float ones, which are then left without a consumer."""

    values: Values
    layers: Collection[str]
    stored: Collection[str]
    fixed_size: bool
    exact: set[str] = field(default_factory=set)
    noise: dict[str, Array] = field(default_factory=dict)

    def convert(self, op: Any, node: ir.Node) -> None:
        values, x, y = self.values, node.inputs[0], node.outputs[0]
        if x and y.name in self.layers and (layer := Linear.of(node)):
            self._linear(op, layer, x, y)
        elif x and y.name in self.stored and (layer := Linear.of(node)):
            scale = values.integers.codes_for(layer.source, [layer], free=True).scale
            floats, step = widen(op, layer, values.as_float(op, x), scale, values.integers)
            values.replace_by_floats(y, floats)
            self._note(layer, scale, step)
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
        return any(layer.name in self.layers for layer in readers(value))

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

    def _codes_for(self, value: ir.Value) -> Quantization:
        """onnxruntime takes five times as long to decode with a scale for each channel."""
        layers = [layer for layer in readers(value) if layer.name in self.layers]
        free = all(
            n.outputs[0].name in self.layers or n.op_type == "MaxPool" for n in value.consumers()
        )
        return self.values.integers.codes_for((str(value.name), 1), layers, free)

    def _note(self, layer: Linear, scale: Array, step: Array) -> None:
        self.noise[layer.name] = layer.spread(self.values.integers.noise(layer, scale, step, True))

    def _linear(self, op: Any, layer: Linear, x: ir.Value, y: ir.Value) -> None:
        values, consumers = self.values, y.consumers()
        source, integers = values.as_input(op, x, layer.axis), values.integers
        scale = source.quantization.scale
        if not gives_codes(layer):
            floats, step = multiply(op, layer, source, integers)
            values.replace_by_floats(y, floats)
            self._note(layer, scale, step)
            return
        if len(consumers) == 1 and is_rectifier(consumers[0]):  # The codes saturate as it does.
            result = self._codes_for(consumers[0].outputs[0])
        elif any(self._reaches_table(node) for node in consumers):
            result = Quantization.by_channel(values.range(y))
        else:
            result = self._codes_for(y)
        # The offset of the result joins the bias, and must fit beside it.
        step = np.maximum(weight_steps(layer, scale), np.abs(result.offset) * result.scale / 2**29)
        rounded = integers.rounded(layer, scale, step)
        values.replace_by_codes(y, convolve(op, layer, source, rounded, result), result)
        self._note(layer, scale, step)

    def _activation(self, op: Any, node: ir.Node, x: ir.Value, y: ir.Value) -> None:
        values, function, shape = self.values, activation_of(node), item_shape(x)
        assert function and shape
        if x not in values.replaced:
            by = Quantization.by_channel(values.range(x))
            if is_rectifier(node):
                by = self._codes_for(y)
            values.add_codes(x, values.quantize(op, x, by), by)
        source = values.quantized[x]
        levels = source.quantization.levels()
        table = np.broadcast_to(function(levels), (256, shape[0]))
        self.exact.add(str(y.name))
        if np.allclose(table, levels, rtol=1e-6, atol=0):
            values.replace_by_codes(y, source.codes, source.quantization)
        elif self._feeds_int8(y):
            result = self._codes_for(y)
            codes = look_up(op, result.encode(table), source.codes, shape, self.fixed_size)
            values.replace_by_codes(y, codes, result)
        else:
            values.replace_by_floats(y, look_up(op, table, source.codes, shape, self.fixed_size))
