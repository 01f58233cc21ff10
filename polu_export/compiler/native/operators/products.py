"""A convolution or a dense layer as nodes: in float32, or in 16 or 8 bits."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import numpy as np

from polu_export.compiler.calibrate import Range
from polu_export.compiler.integers import Integers, readers
from polu_export.compiler.linear import Linear
from polu_export.compiler.native.cores.product import Product
from polu_export.compiler.native.cores.windows import Depthwise
from polu_export.compiler.native.cores.winograd import Spectrum, Tiling, Winograd
from polu_export.compiler.native.nodes import CONSTANT, Node, compute, fixed, packed
from polu_export.compiler.native.operators import codes
from polu_export.compiler.native.operators.attention import matrices
from polu_export.compiler.native.operators.codes import Coded
from polu_export.compiler.native.operators.methods import fastest
from polu_export.compiler.native.operators.pools import shape_of, sliding_of
from polu_export.compiler.native.operators.site import Site
from polu_export.compiler.native.operators.weights import merge_groups, pack, round_to_shorts
from polu_export.compiler.native.precisions import BYTES, FLOATS, SHORTS, Precision
from polu_export.compiler.native.specs import Shape, Sliding, round_up
from polu_export.compiler.native.views import View, gathered
from polu_export.compiler.toom_cook import transforms
from polu_export.util.arrays import Array

_NARROW = 4  # channels
_HEADROOM = 2  # 16 bits can afford room for images that calibration did not see.
_FIXED_ERROR = 2**-9  # as much as one rounding to bfloat16


def weighted(site: Site) -> View:
    linear, multiply = Linear.of(site.node), site.reading.multiply
    if linear is None and site.node.op_type == "MatMul":
        return matrices(site)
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
    window: Sliding
    adapts: bool  # whether its input's step is taken at run time

    @property
    def narrow(self) -> bool:
        return self.x.shape[0] <= _NARROW and self.linear.groups == 1

    @property
    def is_pointwise(self) -> bool:
        return self.window == Sliding()


@dataclass
class Convolver:
    """With `integers`, products take 8 bits where that is faster, unless `spared`, or else 16."""

    compact: bool = False
    integers: Integers | None = None
    spared: Collection[str] = ()
    byte_form: Precision | None = BYTES
    in_shorts: bool = False  # whether, without `integers`, they take 16 bits where that is faster
    # Then also the root mean square of a layer's input, on a made-up picture.
    usual_size: Callable[[Linear], float] = lambda _: 0
    in_8_bits: list[Linear] = field(default_factory=list)  # the layers that were given them
    noise: dict[str, Array] = field(default_factory=dict)  # the most that rounding gives a value
    _coded: dict[tuple[object, ...], Coded] = field(default_factory=dict)
    _first_readers: dict[Node, Linear] = field(default_factory=dict)  # of each node of codes

    def __call__(self, linear: Linear, x: Node) -> Node:
        node, groups, is_last = linear.node, linear.groups, linear.node.outputs[0].is_graph_output()
        kernel = linear.kernel.reshape(*linear.kernel.shape[:2], -1, linear.kernel.shape[-1])
        window, shape = Sliding(), (len(kernel), *x.shape[1:])
        if node.op_type == "Conv":
            window, shape = sliding_of(node), shape_of(node)
        adapts = is_last or linear.axis == -1 or not (self.integers or self._is_bounded(linear, x))
        layer = _Layer(linear, x, shape, kernel, window, adapts)
        if groups == x.shape[0] == shape[0] > 1:
            return self._depthwise(layer)
        choices = [FLOATS, *[SHORTS] * (self.in_shorts or bool(self.integers))]
        if self.integers and not is_last:
            choices = [SHORTS]
            if self.byte_form and linear.name not in self.spared:
                choices.append(self.byte_form)
        may_transform, measured = groups == 1 and not self.compact, math.prod(x.shape) * adapts
        method = fastest(choices, window, kernel.shape[1], shape, may_transform, measured)
        self.in_8_bits += [linear] * (method.precision is self.byte_form)
        if method.step:
            total, bias = self._winograd(layer, method.precision, method.step), linear.bias
        else:
            total, bias = self._direct(layer, method.precision)
        return total + bias if bias.any() else total

    def finish(self, output: Node) -> None:
        for node in codes.add_from_codes(output):
            self._note_codes(self._first_readers[node], node.scale)

    def _is_bounded(self, linear: Linear, x: Node) -> bool:
        """Whether a clip, such as ReLU6, leaves a fixed step fine enough. That saves two passes."""
        step = codes.bound(x) / SHORTS.largest_code(linear.kernel[0].size)
        if not (self.in_shorts and step < math.inf and linear.kernel[0, 0].size == 1):
            return False
        return step / 12**0.5 <= _FIXED_ERROR * self.usual_size(linear)

    def _depthwise(self, layer: _Layer) -> Node:
        """Always in float32: it is bound by loads, not by products."""
        taps = layer.kernel.reshape(len(layer.kernel), 1, -1).astype(np.float32)
        core, work = Depthwise(layer.window, "weigh"), math.prod(layer.shape) * taps.shape[2]
        return compute(core, layer.shape, layer.x, fixed(taps), work=work) + layer.linear.bias

    def _direct(self, layer: _Layer, precision: Precision) -> tuple[Node, Array]:
        """The sums, and the bias that they still lack."""
        kernel, bias = layer.kernel, layer.linear.bias
        if precision is FLOATS:
            floats = codes.narrowed(layer.x) if layer.narrow else layer.x
            return _product(layer, precision, floats, kernel), bias
        x = self._input(layer, precision)
        if precision is SHORTS:
            flat, taps = kernel.reshape(len(kernel), -1), math.prod(layer.window.taps)
            bound = x.longest * math.sqrt(taps) if x.unit else SHORTS.largest_code(flat.shape[1])
            rounded, step = round_to_shorts(flat, bound, by_length=bool(x.unit))
            kernel, step = rounded.reshape(kernel.shape), step * x.scale
        else:
            assert self.integers
            found = self.integers.rounded(layer.linear, x.scale, keep_bias=layer.adapts)
            kernel, step, bias = found.weights.reshape(kernel.shape), found.step, found.bias
        if self.integers:
            most = self._largest_unit(layer, x)
            noise = self.integers.noise(layer.linear, x.scale * most, step * most, at_peak=True)
            self.noise[layer.linear.name] = layer.linear.spread(noise)
        total = _product(layer, precision, x.node, kernel) * step
        zero = x.node.zero - precision.centre
        of_zeros = zero * step * kernel.sum(axis=(1, 2, 3))
        if x.unit is None:
            return total, bias - of_zeros
        return (total - of_zeros if zero else total) * x.unit, bias

    def _winograd(self, layer: _Layer, precision: Precision, step: int) -> Node:
        (outputs, height, width), (_, depth, taps, _) = layer.shape, layer.kernel.shape
        tiles = (math.ceil(height / step), math.ceil(width / step))
        tiling, (a, g, b) = Tiling(step, taps, tiles, layer.window.before), transforms(step, taps)
        flat = layer.kernel.reshape(outputs, depth, -1).transpose(0, 2, 1)
        weights = (np.kron(g, g) @ flat).astype(np.float32)  # [outputs, terms, depth]
        factors, scales, unit = [], [], None
        if precision is SHORTS:
            growth, exact = np.abs(np.kron(b, b)).sum(axis=1), weights
            if layer.adapts:  # A term is seldom half as large as its growth allows.
                largest, bound = SHORTS.high, codes.longest_codes(1, 2 * codes.SLACK)
                unit, units = codes.short_unit(layer.x, bound), growth
            else:  # No input within the range is clipped.
                largest = bound = SHORTS.largest_code(depth)
                units = growth * self._extent(layer) / largest
            weights, steps = round_to_shorts(weights, bound, by_length=layer.adapts)
            if self.integers:  # Each term's rounding of inputs and of weights, and its share.
                most = self._largest_unit(layer, Coded(layer.x, units, unit, largest))
                of_weights = (steps * growth) ** 2 * self._range(layer).peak.sum()
                terms = (units * most) ** 2 * np.square(exact).sum(2) + of_weights
                noise = np.sqrt(terms @ np.square(np.kron(a, a)).max(0) / 12)
                self.noise[layer.linear.name] = layer.linear.spread(noise)
            factors = [
                packed(np.append(1 / units, largest).astype(np.float32)),
                *filter(None, [unit]),
            ]
            scales = [fixed((steps * units)[:, None])]
        shape = (depth, math.prod(tiles), tiling.side**2)
        spectrum = compute(Spectrum(tiling), shape, layer.x, *factors, dtype=precision.input)
        core = Winograd(tiling, round_up(depth, precision.pack), precision=precision)
        packs, work = packed(pack(weights, precision)), math.prod(shape) * outputs
        total = compute(core, layer.shape, spectrum, packs, *scales, work=work)
        return total * unit if unit else total

    def _input(self, layer: _Layer, precision: Precision) -> Coded:
        """Layers that agree share one copy."""
        largest = min(precision.high, SHORTS.largest_code(layer.kernel[0].size))
        form = (layer.is_pointwise, layer.window.taps) if layer.adapts else largest
        if (key := (layer.x, precision, layer.adapts, form, layer.narrow)) not in self._coded:
            self._coded[key] = self._new_input(layer, precision, largest)
            self._first_readers[self._coded[key].node] = layer.linear
        return self._coded[key]

    def _new_input(self, layer: _Layer, precision: Precision, largest: float) -> Coded:
        x, linear, narrow = layer.x, layer.linear, layer.narrow
        if precision is SHORTS and layer.adapts:
            taps = math.prod(layer.window.taps)
            return codes.shorts_by_length(x, taps, layer.is_pointwise, narrow)
        if precision is SHORTS:
            extent = _HEADROOM * self._extent(layer) if self.integers else codes.bound(x)
            scale = np.array([extent / largest])
            self._note_codes(linear, scale)  # The gate may see this value only as these codes.
            return codes.fixed_codes(x, precision, scale, 0, largest, narrow)
        value = linear.node.inputs[0]
        assert self.integers and value
        by = self.integers.codes_for(linear.source, readers(value, linear.axis), free=True)
        if layer.adapts:
            return codes.bytes_by_token(x, by.scale)
        return codes.fixed_codes(x, precision, by.scale, int(by.offset[0]), precision.high, narrow)

    def _note_codes(self, reader: Linear, scale: Array) -> None:
        name, value = reader.source[0], reader.node.inputs[0]
        assert value and value.shape
        noise = (scale / 12**0.5).reshape(-1, *[1] * (len(value.shape) - 2))
        self.noise[name] = np.hypot(self.noise.get(name, 0), noise)

    def _largest_unit(self, layer: _Layer, x: Coded) -> float:
        """That an input within the calibrated range can have."""
        seen = self._range(layer)
        extents = np.maximum(seen.high, -seen.low).clip(1e-12)
        if x.unit is None:
            return 1.0
        if x.node.zero:
            return float((extents / x.scale).max()) / (x.node.zero - 1)
        length = np.linalg.norm(np.full_like(extents, extents.max()) if layer.narrow else extents)
        return float(length) / codes.before_rounding(x.longest, len(extents))

    def _range(self, layer: _Layer) -> Range:
        assert self.integers
        return self.integers.ranges[layer.linear.source]

    def _extent(self, layer: _Layer) -> float:
        seen = self._range(layer)
        return max(float(seen.high.max()), -float(seen.low.min()), 1e-6)


def _product(layer: _Layer, precision: Precision, x: Node, kernel: Array) -> Node:
    (kernel, groups), window = merge_groups(kernel, layer.linear.groups), layer.window
    if x.narrow and window.dilations[1] == 1:  # A row of taps is one run of memory.
        window = replace(window, taps=(window.taps[0], 1))
    rows = kernel.transpose(0, 2, 3, 1).reshape(len(kernel), math.prod(window.taps), -1)
    core = Product(window, round_up(rows.shape[2], precision.pack), groups, precision=precision)
    weights, work = pack(rows, precision), math.prod(layer.shape) * layer.kernel[0].size
    # A gate for each channel multiplies the weights instead, where they are fewer than the values.
    if x.kind == "Mul" and rows.shape[1:] == (1, x.shape[0]) and len(rows) < math.prod(x.shape[1:]):
        gate, values = sorted(x.inputs, key=lambda node: math.prod(node.shape))
        if (gate.shape, values.shape) == ((x.shape[0], 1, 1), x.shape) and gate.kind != CONSTANT:
            gate = gathered(gate, np.arange(x.shape[0]).reshape(1, -1, 1))
            gated = fixed(weights[:, 0, :, :, 0].transpose(2, 0, 1)) * gate
            return compute(core, layer.shape, values, gated, work=work)
    return compute(core, layer.shape, x, packed(weights), work=work)
