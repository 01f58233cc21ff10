"""How a graph's layers take 8 bits: their inputs' codes, their weights, and the noise of both."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from polu_export.compiler.calibrate import Place, Range
from polu_export.compiler.linear import Linear
from polu_export.compiler.quantization import Quantization
from polu_export.compiler.rounding import MAX_WEIGHT, Rounded, round_layer, weight_steps
from polu_export.util.arrays import Array

# The most that rounding may add to a layer, as a share of its size. With more, it keeps fewer than
# three bits, and is not given 8 at all.
CEILING = 1 / 8
_CANCELLING = 2  # Errors that cancel on real images are larger one by one.


@dataclass
class Integers:
    ranges: dict[Place, Range]
    _rounded: dict[tuple[str, bytes, bytes], Rounded] = field(default_factory=dict)

    def codes_for(self, place: Place, layers: Iterable[Linear], free: bool) -> Quantization:
        """Of a value that these layers read. With `free`, a scale for each channel costs no time.

        One loud channel leaves the others few codes. Its weights are then small, so a share of its
        size is moved into them.
        """
        seen, layers = self.ranges[place], list(layers)
        plain = Quantization.uniform(seen)
        if not layers:
            return plain
        balanced = Quantization.balanced(seen, np.max([_reach(x, seen) for x in layers], axis=0))
        noises = [sum(self._share(x, by.scale) for x in layers) for by in (plain, balanced)]
        return balanced if noises[1] < (0.95 if free else 0.5) * noises[0] else plain

    def rounded(
        self, layer: Linear, scale: Array, step: Array | None = None, largest: int = 0, **how: bool
    ) -> Rounded:
        """For inputs in steps of `scale`. Each form is worked out once."""
        step = weight_steps(layer, scale) if step is None else step
        if (key := (layer.name, scale.tobytes(), step.tobytes())) not in self._rounded:
            seen = self.ranges[layer.source]
            self._rounded[key] = round_layer(layer, seen, scale, step, largest or MAX_WEIGHT, **how)
        return self._rounded[key]

    def noise(self, layer: Linear, scale: Array, step: Array, at_peak: bool = False) -> Array:
        """The deviation that steps of `scale` in the input and of `step` give each output."""
        seen = self.ranges[layer.source]
        power = _CANCELLING**2 * seen.peak if at_peak else seen.power - seen.mean**2
        of_input = (np.square(layer.taps).sum(2) * layer.by_input(scale**2)).sum(1)
        of_weights = step**2 * layer.taps.shape[2] * layer.by_input(power.clip(0) / scale**2).sum(1)
        return np.asarray(np.sqrt((of_input + of_weights) / 12))

    def usual_noise(self, layer: Linear) -> Array:
        scale = self.codes_for(layer.source, [layer], free=True).scale
        return self.noise(layer, scale, weight_steps(layer, scale))

    def is_too_coarse(self, layer: Linear) -> bool:
        power = self.ranges[layer.result].power
        return bool(
            (self.usual_noise(layer) > CEILING * np.sqrt(np.maximum(power, power.mean()))).any()
        )

    def _share(self, layer: Linear, scale: Array) -> float:
        noise = self.noise(layer, scale, weight_steps(layer, scale))
        return float(np.mean(noise**2 / _row_power(layer, self.ranges[layer.source])))


def readers(value: ir.Value, axis: int = 1) -> Iterator[Linear]:
    """The layers that read a value along this axis, directly or through a max pool."""
    for node in value.consumers():
        if (layer := Linear.of(node)) and layer.axis == axis:
            yield layer
        elif node.op_type == "MaxPool":
            yield from readers(node.outputs[0], axis)


def _row_power(layer: Linear, seen: Range) -> Array:
    """Of each output, were the inputs unrelated."""
    return np.asarray((np.square(layer.taps).sum(2) * layer.by_input(seen.power)).sum(1) + 1e-60)


def _reach(layer: Linear, seen: Range) -> Array:
    """How much each input channel's weights matter to the outputs."""
    shares = np.square(layer.taps).sum(2) / _row_power(layer, seen)[:, None]
    return np.asarray(np.sqrt(shares.reshape(layer.groups, -1, shares.shape[1]).mean(1).ravel()))
