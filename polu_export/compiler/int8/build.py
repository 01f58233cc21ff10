"""Rebuilding a float graph in int8, with each activation as a table.

After a quantised convolution a channel has 256 possible values, so the activation and the next
quantisation are one look-up in a [256, channels] table. Values are converted on demand: whatever
cannot take codes gets floats, so any graph works.
"""

from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from polu_export.compiler.fast import lowering, rewrite
from polu_export.compiler.int8.coding import Coded, Coding, Range
from polu_export.compiler.int8.convolution import convolve
from polu_export.compiler.int8.fourier import Fourier
from polu_export.compiler.int8.operators import activation_of, linear_weights, tap_coverage
from polu_export.graph.layers import LAYERS_KEY, Layer, decode_layers, encode_layers
from polu_export.graph.tools import Operators, item_shape, literal, reshape, tidy
from polu_export.util.arrays import Array, per_channel


def build_int8(
    model: ir.Model, ranges: dict[str, Range], layers: Collection[str], *, fourier: bool = True
) -> ir.Model:
    """A copy of `model` with the linear layers named in `layers` in int8.

    Without `fourier`, every convolution stays direct: slower, and rounded less often.
    """
    model = model.clone()
    builder = _Builder(ranges, layers, fourier)
    for node in list(model.graph):
        builder.convert(node)
    listed = decode_layers(model.metadata_props[LAYERS_KEY])
    model.metadata_props[LAYERS_KEY] = encode_layers([builder.describe(layer) for layer in listed])
    return rewrite(tidy(model).model, [lowering.rules])


class _Builder:
    """Adds int8 nodes beside the float ones, which are then left without a consumer."""

    def __init__(self, ranges: dict[str, Range], layers: Collection[str], fourier: bool) -> None:
        self.ranges, self.layers, self.fourier = ranges, layers, fourier
        self.op: Any = None
        self.coded: dict[ir.Value, Coded] = {}
        self.floats: dict[ir.Value, ir.Value] = {}  # float twins of values whose node is replaced
        self.replaced: set[ir.Value] = set()
        self.exact: set[str] = set()

    def convert(self, node: ir.Node) -> None:
        self.op = Operators()
        x, y = node.inputs[0], node.outputs[0]
        if x and self._is_int8(node):
            self._linear(node, x, y)
        elif x and activation_of(node) and self._wants_table(x, y):
            self._activation(node, x, y)
        elif x and node.op_type == "MaxPool" and self._comes_as_codes(x) and len(node.outputs) == 1:
            pooled = self.op.MaxPool(self.coded[x].codes, **node.attributes)
            self._replace(y, Coded(pooled, self.coded[x].coding))
        else:
            for i, value in enumerate(node.inputs):
                if value in self.replaced:
                    node.replace_input_with(i, self._as_float(value))
        if self.op.nodes:
            node.prepend(self.op.nodes)

    def describe(self, layer: Layer) -> Layer:
        coded = next((coded for x, coded in self.coded.items() if x.name == layer.name), None)
        layer = msgspec.structs.replace(layer, lossy=layer.name not in self.exact)
        if coded is None:
            return layer
        scale, offset = (tuple(v.tolist()) for v in (coded.coding.scale, coded.coding.offset))
        return msgspec.structs.replace(layer, codes=coded.codes.name, scale=scale, offset=offset)

    def _is_int8(self, node: ir.Node) -> bool:
        return node.outputs[0].name in self.layers

    def _fourier(self, node: ir.Node) -> Fourier | None:
        return Fourier.of(node) if self.fourier else None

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

    def _remember(self, value: ir.Value, coded: Coded) -> None:
        coded.codes.name = f"{value.name}@int8"
        self.coded[value] = coded

    def _replace(self, value: ir.Value, coded: Coded) -> None:
        self._remember(value, coded)
        self.replaced.add(value)

    def _linear(self, node: ir.Node, x: ir.Value, y: ir.Value) -> None:
        op, consumers = self.op, y.consumers()
        if [c.op_type for c in consumers] == ["Relu"]:  # Saturating at code 0 is the ReLU.
            coding = Coding.uniform(self.ranges[str(consumers[0].outputs[0].name)])
        else:
            coding = Coding.by_channel(self.ranges[str(y.name)])
        if fourier := self._fourier(node):
            codes = fourier.to_codes(op, self._as_float(x), self.ranges, coding)
        else:
            codes = self._direct(node, x, coding)
        self._replace(y, Coded(codes, coding))

    def _direct(self, node: ir.Node, x: ir.Value, coding: Coding) -> Any:
        found = linear_weights(node)
        assert found
        op, (kernel, bias), source = self.op, found, self._as_uniform(x)
        dense = node.op_type != "Conv"
        if dense:
            source = Coded(reshape(op, source.codes, -1, kernel.shape[1], 1, 1), source.coding)
        codes = convolve(
            op,
            source,
            coding,
            kernel=kernel,
            bias=bias,
            mean=self.ranges[str(x.name)].mean,
            coverage=tap_coverage(node, kernel),
            attributes={} if dense else node.attributes,
        )
        return reshape(op, codes, -1, len(kernel)) if dense else codes

    def _activation(self, node: ir.Node, x: ir.Value, y: ir.Value) -> None:
        function, shape = activation_of(node), item_shape(x)
        assert function and shape
        if x not in self.replaced:
            coding = Coding.by_channel(self.ranges[str(x.name)])
            self._remember(x, Coded(self._quantize(x, coding), coding))
        source = self.coded[x]
        levels = source.coding.levels()
        table = np.broadcast_to(function(levels), (256, shape[0]))
        self.exact.add(str(y.name))
        if (table == levels).all():
            self.replaced.add(y)
            self.coded[y] = source
        elif self._feeds_int8(y) and not all(map(self._fourier, y.consumers())):
            coding = Coding.uniform(self.ranges[str(y.name)])
            self._replace(y, Coded(self._look_up(coding.encode(table), source, shape), coding))
        else:
            self.replaced.add(y)
            self._twin(y, self._look_up(table, source, shape))

    def _look_up(self, table: Array, source: Coded, shape: tuple[int, ...]) -> Any:
        """onnxruntime runs int8 convolutions channels last, so these transposes cancel at load."""
        op, rank = self.op, len(shape) + 1
        last = op.Transpose(source.codes, perm=(0, *range(2, rank), 1))
        rows = op.Cast(reshape(op, last, -1, shape[0]), to=ir.DataType.INT32)
        if table.dtype == np.uint8:  # It gathers 16-bit entries faster, even with the cast back.
            found = op.GatherElements(literal(op, table, np.uint16), rows, axis=0)
            found = op.Cast(found, to=ir.DataType.UINT8)
        else:
            found = op.GatherElements(literal(op, table), rows, axis=0)
        found = reshape(op, found, -1, *shape[1:], shape[0])
        return op.Transpose(found, perm=(0, rank - 1, *range(1, rank - 1)))

    def _quantize(self, x: ir.Value, coding: Coding) -> Any:
        op, rank = self.op, len(x.shape or ())
        x = self._as_float(x)
        if coding.is_uniform:
            return op.QuantizeLinear(x, *coding.literals(op))
        scaled = op.Mul(x, literal(op, per_channel(1 / coding.scale, rank)))
        shifted = op.Add(scaled, literal(op, per_channel(coding.offset, rank)))
        return op.QuantizeLinear(shifted, literal(op, 1), literal(op, 0, np.uint8))

    def _as_uniform(self, x: ir.Value) -> Coded:
        if x in self.coded and self.coded[x].coding.is_uniform:
            return self.coded[x]
        coding = Coding.uniform(self.ranges[str(x.name)])
        return Coded(self._quantize(x, coding), coding)

    def _as_float(self, x: ir.Value) -> ir.Value:
        if x in self.replaced and x not in self.floats:
            op, coded, rank = self.op, self.coded[x], len(x.shape or ())
            if coded.coding.is_uniform:
                self._twin(x, op.DequantizeLinear(coded.codes, *coded.coding.literals(op)))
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
