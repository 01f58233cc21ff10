"""A convolution or a dense layer as nodes: in float32, or in 16 or 8 bits."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from polu_export.compiler.calibrate import Range
from polu_export.compiler.integers import Integers, readers
from polu_export.compiler.linear import Linear
from polu_export.compiler.native.methods import fastest
from polu_export.compiler.native.nodes import Node, apply, compute, fixed, packed
from polu_export.compiler.native.pools import sliding_of
from polu_export.compiler.native.specs import (
    PACK,
    Depthwise,
    Product,
    Shape,
    Sliding,
    Spectrum,
    Tiling,
    Winograd,
    round_up,
)
from polu_export.compiler.native.weights import largest_code, merge_groups, pack, round_to_shorts
from polu_export.compiler.toom_cook import transforms
from polu_export.util.arrays import Array

_NARROW = 4  # channels
_HEADROOM = 2  # 16 bits can afford room for images that calibration did not see.


@dataclass(frozen=True)
class _Layer:
    linear: Linear
    x: Node
    shape: Shape
    kernel: Array  # [outputs, inputs of a group, height, width]
    bias: Array
    window: Sliding
    groups: int


@dataclass
class Convolver:
    """With `integers`, products take 8 bits where that is faster, unless `spared`, or else 16."""

    compact: bool = False
    integers: Integers | None = None
    spared: Collection[str] = ()
    has_byte_products: bool = True
    in_8_bits: list[Linear] = field(default_factory=list)  # the layers that were given them
    noise: dict[str, Array] = field(default_factory=dict)  # the most that rounding gives a value
    _coded: dict[tuple[Node, str, int, bool], Node] = field(default_factory=dict)

    def __call__(self, linear: Linear, x: Node, shape: Shape) -> Node:
        node, groups, name = linear.node, linear.groups, linear.name
        kernel = linear.kernel.reshape(*linear.kernel.shape[:2], -1, linear.kernel.shape[-1])
        window = sliding_of(node) if node.op_type == "Conv" else Sliding()
        layer = _Layer(linear, x, shape, kernel, linear.bias, window, groups)
        if groups == x.shape[0] == shape[0] > 1:
            return self._depthwise(layer)
        dtypes = ["float32"]
        if self.integers and not node.outputs[0].is_graph_output():
            dtypes = ["int16", *["uint8"] * (self.has_byte_products and name not in self.spared)]
        may_transform = groups == 1 and not self.compact
        method = min(fastest(t, window, kernel.shape[1], shape, may_transform) for t in dtypes)
        self.in_8_bits += [linear] * (method.dtype == "uint8")
        if method.step:
            return self._winograd(layer, method.dtype, method.step)
        return self._direct(layer, method.dtype)

    def _depthwise(self, layer: _Layer) -> Node:
        """Always in float32: it is bound by loads, not by products."""
        taps = layer.kernel.reshape(len(layer.kernel), 1, -1).astype(np.float32)
        core, work = Depthwise(layer.window, "weigh"), math.prod(layer.shape) * taps.shape[2]
        total = compute(core, layer.shape, layer.x, fixed(taps), work=work)
        return apply("Add", total, layer.bias)

    def _direct(self, layer: _Layer, dtype: str) -> Node:
        kernel, bias, window = layer.kernel, layer.bias, layer.window
        narrow = layer.x.shape[0] <= _NARROW and layer.groups == 1
        largest = largest_code(kernel[0].size)
        x, scale = self._input(layer, dtype, largest, narrow), None
        if dtype == "int16":
            rounded, step = round_to_shorts(kernel.reshape(len(kernel), -1), largest)
            kernel, scale = rounded.reshape(kernel.shape), step * x.scale
        elif dtype == "uint8":
            assert self.integers
            found = self.integers.rounded(layer.linear, x.scale)
            kernel, scale = found.weights.reshape(kernel.shape), found.step
            bias = found.bias - x.zero * scale * kernel.sum(axis=(1, 2, 3))
        if self.integers and scale is not None:
            self._note(layer, self.integers.noise(layer.linear, x.scale, scale, at_peak=True))
        kernel, groups = merge_groups(kernel, layer.groups)
        if narrow and window.dilations[1] == 1:  # A row of taps is one run of memory.
            window = replace(window, taps=(window.taps[0], 1))
        rows = kernel.transpose(0, 2, 3, 1).reshape(len(kernel), math.prod(window.taps), -1)
        core = Product(window, round_up(rows.shape[2], PACK[dtype]), groups)
        work = math.prod(layer.shape) * layer.kernel[0].size
        total = compute(core, layer.shape, x, packed(pack(rows, PACK[dtype])), work=work)
        return apply("Add", total if scale is None else apply("Mul", total, scale), bias)

    def _winograd(self, layer: _Layer, dtype: str, step: int) -> Node:
        (outputs, height, width), (_, depth, taps, _) = layer.shape, layer.kernel.shape
        tiles = (math.ceil(height / step), math.ceil(width / step))
        tiling, (a, g, b) = Tiling(step, taps, tiles, layer.window.before), transforms(step, taps)
        flat = layer.kernel.reshape(outputs, depth, -1).transpose(0, 2, 1)
        weights = (np.kron(g, g) @ flat).astype(np.float32)  # [outputs, terms, depth]
        factors, scales = [], []
        if dtype == "int16":
            largest, growth = largest_code(depth), np.abs(np.kron(b, b)).sum(axis=1)
            unit = growth * self._extent(layer) / largest  # No input within the range is clipped.
            exact, (weights, steps) = weights, round_to_shorts(weights, largest)
            # Each term's rounding of inputs and of weights, and its share in an output.
            power = growth**2 * self._range(layer).peak.sum()
            terms = unit**2 * np.square(exact).sum(2) + steps**2 * power
            self._note(layer, np.sqrt(terms @ np.square(np.kron(a, a)).max(0) / 12))
            factors = [packed(np.append(1 / unit, largest).astype(np.float32))]
            scales = [fixed((steps * unit)[:, None])]
        shape = (depth, math.prod(tiles), tiling.side**2)
        x = self._input(layer, "float32", 0, False)
        spectrum = compute(Spectrum(tiling), shape, x, *factors, dtype=dtype)
        core = Winograd(tiling, round_up(depth, PACK[dtype]))
        matrices, work = packed(pack(weights, PACK[dtype])), math.prod(shape) * outputs
        total = compute(core, layer.shape, spectrum, matrices, *scales, work=work)
        return apply("Add", total, layer.bias)

    def _note(self, layer: _Layer, noise: Array) -> None:
        self.noise[layer.linear.name] = layer.linear.spread(noise)

    def _range(self, layer: _Layer) -> Range:
        assert self.integers
        return self.integers.ranges[layer.linear.source]

    def _extent(self, layer: _Layer) -> float:
        seen = self._range(layer)
        return max(float(seen.high.max()), -float(seen.low.min()), 1e-6)

    def _input(self, layer: _Layer, dtype: str, largest: int, narrow: bool) -> Node:
        """The layer's input as its products read it. Layers that agree share one copy."""
        x, key = layer.x, (layer.x, dtype, largest if dtype == "int16" else 0, narrow)
        if key not in self._coded and dtype == "float32":
            self._coded[key] = apply("Identity", x, narrow=True) if narrow else x
        elif key not in self._coded:
            scale = np.array([_HEADROOM * self._extent(layer) / largest])
            zero, low, high, value = 0, -largest, largest, layer.linear.node.inputs[0]
            assert self.integers and value
            if dtype == "uint8":
                by = self.integers.codes_for(layer.linear.source, readers(value), free=True)
                scale, zero, low, high = by.scale, int(by.offset[0]), 0, 255
            else:  # The gate may see this value only as these codes.
                name = layer.linear.source[0]
                self.noise[name] = np.hypot(self.noise.get(name, 0), scale / 12**0.5)
            fields = {"dtype": dtype, "scale": scale, "zero": zero, "narrow": narrow}
            offset = zero + 0.5 * (dtype == "uint8")
            self._coded[key] = apply("Quantize", x, 1 / scale, offset, low, high, **fields)
        return self._coded[key]
