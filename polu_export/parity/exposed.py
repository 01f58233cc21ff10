"""A file with its layers exposed: an ONNX graph that is cut open, or a program that traces."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx

from polu_export.graph.layers import LAYERS_KEY, NHWC, Layer, decode_layers
from polu_export.graph.protos import cut, metadata
from polu_export.package.contract import CONTRACT_KEY
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.tracing import Traceable
from polu_export.util.arrays import OUTPUT, Array, Floats, per_channel

_HALF = onnx.TensorProto.FLOAT16
_PROBE = -0.03  # Far enough from -1 for an exponent to show.

Values = Mapping[str, Floats]  # layers by name: float, channels first


class Exposed(Protocol):
    layers: list[Layer]  # all that it lists
    held: list[str]  # those of them that it really has
    contract: str | None

    def keep(self, names: Collection[str]) -> None:
        """From now on it holds only these."""

    def sizes(self) -> dict[str, int]:
        """How many values each layer that it holds has for one input, or 0 if that is not known."""

    def read(self, x: Array, names: Sequence[str]) -> Values:
        """Some of the layers that it holds, on its own kind of input."""

    def probe(self, x: Array, actual: Values, wanted: Sequence[str]) -> tuple[Values, Values]:
        """Drive every channel of the activations in `wanted` below zero: what goes in and out."""


class ExposedGraph:
    def __init__(self, model: onnx.ModelProto, **session: Any) -> None:
        self.model, self._session = model, session
        notes = metadata(model)
        self.contract = notes.get(CONTRACT_KEY)
        self.layers = decode_layers(notes.get(LAYERS_KEY, "[]"))
        values = {name for node in model.graph.node for name in node.output}
        # Each layer's values in the graph. It is read from the first.
        self._forms: dict[Layer, list[str]] = {
            layer: forms
            for layer in self.layers
            if (
                forms := [
                    n for n in (layer.codes, layer.name, layer.name + NHWC) if n and n in values
                ]
            )
        }
        self.held = [layer.name for layer in self._forms]

    def keep(self, names: Collection[str]) -> None:
        self._forms = {layer: forms for layer, forms in self._forms.items() if layer.name in names}
        self.held = [layer.name for layer in self._forms]

    def sizes(self) -> dict[str, int]:
        dims = {v.name: v.type.tensor_type.shape.dim[1:] for v in self.model.graph.value_info}
        known = {name: math.prod(d.dim_value for d in some) for name, some in dims.items()}
        return {layer.name: known.get(forms[0], 0) for layer, forms in self._forms.items()}

    def read(self, x: Array, names: Sequence[str]) -> Values:
        return self._run(names, {self.model.graph.input[0].name: x})

    def probe(self, x: Array, actual: Values, wanted: Sequence[str]) -> tuple[Values, Values]:
        fed, given = {self.model.graph.input[0].name: x}, {}
        computed = {forms[0] for layer, forms in self._forms.items() if layer.name in wanted}
        for layer, forms in self._forms.items():
            if forms[0] in computed:
                continue
            shape = actual[layer.name].shape
            # A ramp is smooth, so its lowest values also come through a max pool.
            ramp = np.linspace(0, 1, actual[layer.name][:, 0].size, dtype=np.float32)
            ramp = ramp.reshape(shape[0], 1, *shape[2:])
            if layer.codes:
                codes = np.rint(255 * ramp).astype(np.uint8)
                fed[layer.codes] = np.broadcast_to(codes, shape)
                value = dequantize(layer, codes, len(shape))
            else:
                value = -2 * 32**-ramp
            given[layer.name] = value = np.broadcast_to(value, shape)
            for name in set(forms) - {layer.codes}:
                fed[name] = np.moveaxis(value, 1, -1) if name.endswith(NHWC) else value
        found = self._run([name for name in self.held if name not in given], fed)
        return {**given, **found}, {name: found[name] for name in wanted}

    def _run(self, wanted: Sequence[str], fed: Mapping[str, Array]) -> Values:
        forms = {layer: forms[0] for layer, forms in self._forms.items() if layer.name in wanted}
        outputs = list(dict.fromkeys(forms.values()))  # Two layers may share their codes.
        halves = {
            v.name for v in self.model.graph.value_info if v.type.tensor_type.elem_type == _HALF
        }
        fed = {name: x.astype(np.float16) if name in halves else x for name, x in fed.items()}
        content, inputs = cut(self.model, outputs, fed)
        inputs = {name: np.ascontiguousarray(value) for name, value in inputs.items()}
        found = Session(content, once=True, **self._session).run(inputs, outputs)
        values = {}
        for layer, name in forms.items():
            value = found[name]
            if name == layer.codes:
                value = dequantize(layer, value, value.ndim)
            value = value.astype(np.float32, copy=False)
            values[layer.name] = np.moveaxis(value, -1, 1) if name.endswith(NHWC) else value
        return values


class ExposedProgram:
    def __init__(self, program: Traceable) -> None:
        self._program, own = program, program.description
        self.contract: str | None = own.contract.to_json()
        self.layers, self._probed = own.layers, own.probed
        self.held = [x.name for x in self.layers if x.name in (*own.traced, OUTPUT)]

    def keep(self, names: Collection[str]) -> None:
        self.held = [name for name in self.held if name in names]
        self._probed = {out: fed for out, fed in self._probed.items() if fed in names}

    def sizes(self) -> dict[str, int]:
        traced = self._program.description.traced
        return {name: math.prod(traced[name].shape) if name in traced else 0 for name in self.held}

    def read(self, x: Array, names: Sequence[str]) -> Values:
        return self._program.trace(x, names)

    def probe(self, x: Array, actual: Values, wanted: Sequence[str]) -> tuple[Values, Values]:
        probed = [name for name in wanted if name in self._probed]
        fed = {
            name: np.full_like(actual[name], _PROBE) for name in (self._probed[n] for n in probed)
        }
        return {**actual, **fed}, self._program.trace(x, probed, _PROBE)


def dequantize(layer: Layer, codes: Array | int, rank: int) -> Floats:
    offset, scale = (per_channel(v, rank).astype(np.float32) for v in (layer.offset, layer.scale))
    return (codes - offset) * scale
