"""Rebuilding a float graph in int8, with each activation as a table.

After a quantised convolution a channel has 256 possible values, so the activation and the next
quantisation are one look-up in a [256, channels] table. Values are converted on demand: whatever
cannot take codes gets floats, so any graph works.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from polu_export.arrays import Array, per_channel
from polu_export.graph.layers import LAYERS_KEY, Layer, decode_layers, encode_layers
from polu_export.graph.tools import attribute, item_shape, literal, reshape, tidy
from polu_export.optimize import lowering, rewrite
from polu_export.quantize.calibrate import Range
from polu_export.quantize.coding import Coding, round_kernel
from polu_export.quantize.operators import activation_of, linear_weights, tap_coverage


@dataclass(frozen=True)
class _Coded:
    codes: ir.Value
    coding: Coding


class _Operators(ir.tape.Tape):
    """Records nodes as `op.Name(inputs, attribute=value)`, as the rewrite rules spell them."""

    def __getattr__(self, op_type: str) -> Any:
        return lambda *inputs, **attributes: self.op(op_type, inputs, attributes)


def values_to_calibrate(model: ir.Model) -> set[str]:
    nodes = [node for node in model.graph if linear_weights(node) or activation_of(node)]
    return {str(v.name) for node in nodes for v in (node.inputs[0], node.outputs[0]) if v}


def build_int8(model: ir.Model, ranges: dict[str, Range], layers: Collection[str]) -> ir.Model:
    """A copy of `model` with the linear layers named in `layers` in int8."""
    model = model.clone()
    builder = _Builder(ranges, layers)
    for node in list(model.graph):
        builder.convert(node)
    listed = decode_layers(model.metadata_props[LAYERS_KEY])
    model.metadata_props[LAYERS_KEY] = encode_layers([builder.describe(layer) for layer in listed])
    return rewrite(tidy(model).model, [lowering.rules])


class _Builder:
    """Adds int8 nodes beside the float ones, which are then left without a consumer."""

    def __init__(self, ranges: dict[str, Range], layers: Collection[str]) -> None:
        self.ranges, self.layers = ranges, layers
        self.op: Any = None
        self.coded: dict[ir.Value, _Coded] = {}
        self.floats: dict[ir.Value, ir.Value] = {}  # float twins of values whose node is replaced
        self.replaced: set[ir.Value] = set()
        self.exact: set[str] = set()
        self.named: dict[str, _Coded] = {}

    def convert(self, node: ir.Node) -> None:
        self.op = _Operators()
        x, y = node.inputs[0], node.outputs[0]
        if x and self._is_int8(node):
            self._linear(node, x, y)
        elif x and activation_of(node) and self._wants_table(x, y):
            self._activation(node, x, y)
        elif x and node.op_type == "MaxPool" and self._comes_as_codes(x) and len(node.outputs) == 1:
            pooled = self.op.MaxPool(self.coded[x].codes, **node.attributes)
            self._replace(y, _Coded(pooled, self.coded[x].coding))
        else:
            for i, value in enumerate(node.inputs):
                if value in self.replaced:
                    node.replace_input_with(i, self._as_float(value))
        if self.op.nodes:
            node.prepend(self.op.nodes)

    def describe(self, layer: Layer) -> Layer:
        coded = self.named.get(layer.name)
        layer = msgspec.structs.replace(layer, lossy=layer.name not in self.exact)
        if coded is None:
            return layer
        scale, offset = (tuple(v.tolist()) for v in (coded.coding.scale, coded.coding.offset))
        return msgspec.structs.replace(layer, codes=coded.codes.name, scale=scale, offset=offset)

    def _is_int8(self, node: ir.Node) -> bool:
        return node.outputs[0].name in self.layers

    def _comes_as_codes(self, value: ir.Value) -> bool:
        """A table of floats also replaces its value, but leaves no codes."""
        return value in self.replaced and value in self.coded

    def _feeds_int8(self, value: ir.Value) -> bool:
        return any(
            self._is_int8(node) or (node.op_type == "MaxPool" and self._feeds_int8(node.outputs[0]))
            for node in value.consumers()
        )

    def _wants_table(self, x: ir.Value, y: ir.Value) -> bool:
        """After an int8 layer; or after a sum, where quantising is cheaper than a float PoLU."""
        source = x.producer()
        after_sum = source is not None and source.op_type == "Add" and self._feeds_int8(y)
        return not y.is_graph_output() and (self._comes_as_codes(x) or after_sum)

    def _remember(self, value: ir.Value, coded: _Coded) -> None:
        coded.codes.name = f"{value.name}@int8"
        self.coded[value] = self.named[str(value.name)] = coded

    def _replace(self, value: ir.Value, coded: _Coded) -> None:
        self._remember(value, coded)
        self.replaced.add(value)

    def _linear(self, node: ir.Node, x: ir.Value, y: ir.Value) -> None:
        found = linear_weights(node)
        assert found
        op, (kernel, bias) = self.op, found
        source = self._as_uniform(x)
        consumers = y.consumers()
        if [c.op_type for c in consumers] == ["Relu"]:  # Saturating at code 0 is the ReLU.
            coding = Coding.uniform(self.ranges[str(consumers[0].outputs[0].name)])
        else:
            coding = Coding.by_channel(self.ranges[str(y.name)])
        # Each channel's own scale and offset go into its weight scale and bias, at no cost.
        bias = bias + coding.offset * coding.scale
        input_scale = source.coding.scale.astype(np.float64)
        coverage = tap_coverage(node, kernel)
        least_step = (np.abs(bias) + coding.scale) / input_scale / 2**30  # The bias must fit int32.
        weights, step = round_kernel(kernel, least_step, coverage)
        # Take out what the rounded weights add to the output on average.
        groups = attribute(node, "group", 1)
        mean = (
            self.ranges[str(x.name)].mean.reshape(groups, -1).repeat(len(kernel) // groups, axis=0)
        )
        error = (weights * per_channel(step, kernel.ndim + 1) - kernel) * coverage
        bias = bias - (error.reshape(*kernel.shape[:2], -1).sum(axis=2) * mean).sum(axis=1)

        dense = node.op_type != "Conv"
        codes = op.QLinearConv(
            reshape(op, source.codes, -1, kernel.shape[1], 1, 1) if dense else source.codes,
            *self._scale_and_zero(source.coding),
            literal(op, weights, np.int8),
            literal(op, step / coding.scale),
            literal(op, 0, np.int8),
            literal(op, 1),
            literal(op, 0, np.uint8),
            literal(op, np.rint(bias / (input_scale * step)), np.int32),
            **({} if dense else node.attributes),
        )
        self._replace(y, _Coded(reshape(op, codes, -1, len(kernel)) if dense else codes, coding))

    def _activation(self, node: ir.Node, x: ir.Value, y: ir.Value) -> None:
        function, shape = activation_of(node), item_shape(x)
        assert function and shape
        if x not in self.replaced:
            coding = Coding.by_channel(self.ranges[str(x.name)])
            self._remember(x, _Coded(self._quantize(x, coding), coding))
        source = self.coded[x]
        levels = source.coding.levels()
        table = np.broadcast_to(function(levels), (256, shape[0]))
        self.exact.add(str(y.name))
        if (table == levels).all():
            self.replaced.add(y)
            self.coded[y] = self.named[str(y.name)] = source
        elif self._feeds_int8(y):
            coding = Coding.uniform(self.ranges[str(y.name)])
            self._replace(y, _Coded(self._look_up(coding.encode(table), source, shape), coding))
        else:
            self.replaced.add(y)
            self._twin(y, self._look_up(table.astype(np.float32), source, shape))

    def _look_up(self, table: Array, source: _Coded, shape: tuple[int, ...]) -> Any:
        """onnxruntime runs int8 convolutions channels last, so these transposes cancel at load."""
        op, rank = self.op, len(shape) + 1
        last = op.Transpose(source.codes, perm=(0, *range(2, rank), 1))
        rows = op.Cast(reshape(op, last, -1, shape[0]), to=ir.DataType.INT32)
        found = op.GatherElements(literal(op, table, table.dtype.type), rows, axis=0)
        found = reshape(op, found, -1, *shape[1:], shape[0])
        return op.Transpose(found, perm=(0, rank - 1, *range(1, rank - 1)))

    def _scale_and_zero(self, coding: Coding) -> tuple[Any, Any]:
        return literal(self.op, coding.scale[0]), literal(self.op, coding.offset[0], np.uint8)

    @staticmethod
    def _is_uniform(coding: Coding) -> bool:
        return len(coding.scale) == 1 and float(coding.offset[0]).is_integer()

    def _quantize(self, x: ir.Value, coding: Coding) -> Any:
        op, rank = self.op, len(x.shape or ())
        x = self._as_float(x)
        if self._is_uniform(coding):
            return op.QuantizeLinear(x, *self._scale_and_zero(coding))
        scaled = op.Mul(x, literal(op, per_channel(1 / coding.scale, rank)))
        shifted = op.Add(scaled, literal(op, per_channel(coding.offset, rank)))
        return op.QuantizeLinear(shifted, literal(op, 1), literal(op, 0, np.uint8))

    def _as_uniform(self, x: ir.Value) -> _Coded:
        if x in self.coded and self._is_uniform(self.coded[x].coding):
            return self.coded[x]
        coding = Coding.uniform(self.ranges[str(x.name)])
        return _Coded(self._quantize(x, coding), coding)

    def _as_float(self, x: ir.Value) -> ir.Value:
        if x in self.replaced and x not in self.floats:
            op, coded, rank = self.op, self.coded[x], len(x.shape or ())
            if self._is_uniform(coded.coding):
                self._twin(x, op.DequantizeLinear(coded.codes, *self._scale_and_zero(coded.coding)))
            else:
                scale, offset = (
                    per_channel(v, rank) for v in (coded.coding.scale, coded.coding.offset)
                )
                centred = op.Sub(op.Cast(coded.codes, to=ir.DataType.FLOAT), literal(op, offset))
                self._twin(x, op.Mul(centred, literal(op, scale)))
        return self.floats.get(x, x)

    def _twin(self, value: ir.Value, twin: ir.Value) -> None:
        twin.name = value.name
        self.floats[value] = twin
