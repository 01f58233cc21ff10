"""A convolution or a dense layer as nodes: in float32, or in 16 or 8 bits."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from polu_export.compiler.calibrate import Range
from polu_export.compiler.integers import Integers, readers
from polu_export.compiler.linear import Linear
from polu_export.compiler.native.cores.product import Product
from polu_export.compiler.native.cores.windows import Depthwise
from polu_export.compiler.native.cores.winograd import Spectrum, Tiling, Winograd
from polu_export.compiler.native.nodes import Node, apply, compute, fixed, packed
from polu_export.compiler.native.operators.methods import fastest
from polu_export.compiler.native.operators.pools import shape_of, sliding_of
from polu_export.compiler.native.operators.site import Site
from polu_export.compiler.native.operators.weights import merge_groups, pack, round_to_shorts
from polu_export.compiler.native.precisions import BYTES, FLOATS, SHORTS, Precision
from polu_export.compiler.native.specs import Shape, Sliding, round_up
from polu_export.compiler.native.views import View
from polu_export.compiler.toom_cook import transforms
from polu_export.util.arrays import Array

_NARROW = 4  # channels
_HEADROOM = 2  # 16 bits can afford room for images that calibration did not see.


def weighted(site: Site) -> View:
    linear, multiply = Linear.of(site.node), site.reading.multiply
    if linear is None:
        raise NotImplementedError("unless it multiplies channels by constant weights")
    if site.node.op_type == "Conv":
        return View.of(multiply(linear, site.x.image()), site.dims)
    return site.x.by_pixel(-1, lambda x: multiply(linear, x))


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

    def __call__(self, linear: Linear, x: Node) -> Node:
        node, groups, name = linear.node, linear.groups, linear.name
        kernel = linear.kernel.reshape(*linear.kernel.shape[:2], -1, linear.kernel.shape[-1])
        window, shape = Sliding(), (len(kernel), *x.shape[1:])
        if node.op_type == "Conv":
            window, shape = sliding_of(node), shape_of(node)
        layer = _Layer(linear, x, shape, kernel, linear.bias, window, groups)
        if groups == x.shape[0] == shape[0] > 1:
            return self._depthwise(layer)
        choices = [FLOATS]
        if self.integers and not node.outputs[0].is_graph_output():
            choices = [SHORTS, *[BYTES] * (self.has_byte_products and name not in self.spared)]
        may_transform = groups == 1 and not self.compact
        method = fastest(choices, window, kernel.shape[1], shape, may_transform)
        self.in_8_bits += [linear] * (method.precision is BYTES)
        if method.step:
            return self._winograd(layer, method.precision, method.step)
        return self._direct(layer, method.precision)

    def _depthwise(self, layer: _Layer) -> Node:
        """Always in float32: it is bound by loads, not by products."""
        taps = layer.kernel.reshape(len(layer.kernel), 1, -1).astype(np.float32)
        core, work = Depthwise(layer.window, "weigh"), math.prod(layer.shape) * taps.shape[2]
        total = compute(core, layer.shape, layer.x, fixed(taps), work=work)
        return total + layer.bias

    def _direct(self, layer: _Layer, precision: Precision) -> Node:
        kernel, bias, window = layer.kernel, layer.bias, layer.window
        narrow = layer.x.shape[0] <= _NARROW and layer.groups == 1
        largest = SHORTS.largest_code(kernel[0].size)
        x, scale = self._input(layer, precision, largest, narrow), None
        if precision is SHORTS:
            rounded, step = round_to_shorts(kernel.reshape(len(kernel), -1), largest)
            kernel, scale = rounded.reshape(kernel.shape), step * x.scale
        elif precision is BYTES:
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
        core = Product(window, round_up(rows.shape[2], precision.pack), groups, precision=precision)
        work = math.prod(layer.shape) * layer.kernel[0].size
        total = compute(core, layer.shape, x, packed(pack(rows, precision)), work=work)
        return (total if scale is None else total * scale) + bias

    def _winograd(self, layer: _Layer, precision: Precision, step: int) -> Node:
        (outputs, height, width), (_, depth, taps, _) = layer.shape, layer.kernel.shape
        tiles = (math.ceil(height / step), math.ceil(width / step))
        tiling, (a, g, b) = Tiling(step, taps, tiles, layer.window.before), transforms(step, taps)
        flat = layer.kernel.reshape(outputs, depth, -1).transpose(0, 2, 1)
        weights = (np.kron(g, g) @ flat).astype(np.float32)  # [outputs, terms, depth]
        factors, scales = [], []
        if precision is SHORTS:
            largest, growth = SHORTS.largest_code(depth), np.abs(np.kron(b, b)).sum(axis=1)
            unit = growth * self._extent(layer) / largest  # No input within the range is clipped.
            exact, (weights, steps) = weights, round_to_shorts(weights, largest)
            # Each term's rounding of inputs and of weights, and its share in an output.
            power = growth**2 * self._range(layer).peak.sum()
            terms = unit**2 * np.square(exact).sum(2) + steps**2 * power
            self._note(layer, np.sqrt(terms @ np.square(np.kron(a, a)).max(0) / 12))
            factors = [packed(np.append(1 / unit, largest).astype(np.float32))]
            scales = [fixed((steps * unit)[:, None])]
        shape = (depth, math.prod(tiles), tiling.side**2)
        x = self._input(layer, FLOATS, 0, False)
        spectrum = compute(Spectrum(tiling), shape, x, *factors, dtype=precision.input)
        core = Winograd(tiling, round_up(depth, precision.pack), precision=precision)
        matrices, work = packed(pack(weights, precision)), math.prod(shape) * outputs
        total = compute(core, layer.shape, spectrum, matrices, *scales, work=work)
        return total + layer.bias

    def _note(self, layer: _Layer, noise: Array) -> None:
        self.noise[layer.linear.name] = layer.linear.spread(noise)

    def _range(self, layer: _Layer) -> Range:
        assert self.integers
        return self.integers.ranges[layer.linear.source]

    def _extent(self, layer: _Layer) -> float:
        seen = self._range(layer)
        return max(float(seen.high.max()), -float(seen.low.min()), 1e-6)

    def _input(self, layer: _Layer, precision: Precision, largest: int, narrow: bool) -> Node:
        """The layer's input as its products read it. Layers that agree share one copy."""
        x, key = layer.x, (precision, largest if precision is SHORTS else 0, narrow)
        if key not in x.copies and precision is FLOATS:
            x.copies[key] = apply("Identity", x, narrow=True) if narrow else x
        elif key not in x.copies:
            scale = np.array([_HEADROOM * self._extent(layer) / largest])
            zero, ends, value = 0, (-largest, largest), layer.linear.node.inputs[0]
            assert self.integers and value
            if precision is BYTES:
                by = self.integers.codes_for(layer.linear.source, readers(value), free=True)
                scale, zero, ends = by.scale, int(by.offset[0]), (0, 255)
            else:  # The gate may see this value only as these codes.
                name = layer.linear.source[0]
                self.noise[name] = np.hypot(self.noise.get(name, 0), scale / 12**0.5)
            fields = {"dtype": precision.input, "scale": scale, "zero": zero, "narrow": narrow}
            offset = zero + 0.5 * (precision.low == 0)
            x.copies[key] = apply("Quantize", x, 1 / scale, offset, *ends, **fields)
        return x.copies[key]
