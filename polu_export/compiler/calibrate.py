"""What each channel of a graph's values holds, on real images."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from polu_export.compiler.linear import Linear
from polu_export.errors import explained
from polu_export.graph.tools import serialize, tidy
from polu_export.runtime.backends.onnx import Session
from polu_export.util.arrays import INPUT, Array, Floats
from polu_export.util.progress import progress

Place = tuple[str, int]  # a value's name, and the axis of its channels: 1 or -1
_MOST_CORRELATED = 4096  # channels
_PIXELS = 64  # of each image, for the channels' correlations
_PIXELS_AT_ONCE = 1024


@dataclass
class Range:
    """Of each channel."""

    low: Array
    high: Array
    mean: Array
    power: Array  # the mean square
    peak: Array  # the largest mean square of any batch
    moment: Array | None = None  # the mean product of each pair of channels
    rows: int = 0  # that `moment` rests on
    likeness: float = 0.0  # the correlation of neighbouring pixels


def calibrate(
    model: ir.Model,
    names: Iterable[str],
    batches: Iterable[Floats],
    extremes: Iterable[Floats] = (),
    known: Mapping[Place, Range] = {},
) -> dict[Place, Range]:
    """Of the named values, and of both ends of each layer with weights, unless they are `known`.

    `extremes` widen the ranges and leave the averages alone. Memory does not grow with the images.
    """
    model, layers = model.clone(), [layer for node in model.graph if (layer := Linear.of(node))]
    inputs = {layer.source for layer in layers}
    places = inputs | {layer.result for layer in layers} | {(name, 1) for name in names}
    if not (places := places - known.keys()):
        return dict(known)
    wanted = {name for name, _ in places}
    found = [v for node in model.graph for v in node.outputs if v.name in wanted]
    model.graph.outputs[:] = found or list(model.graph.outputs)
    tidy(model)
    ranges: dict[Place, Range] = {}
    drawn: dict[Place, list[Array]] = {place: [] for place in places & inputs}
    with progress("Calibrating"), explained("cannot calibrate"):
        session, seen = Session(serialize(model)), 0
        for typical, some in ((True, batches), (False, extremes)):
            for batch in some:
                seen += len(batch)
                values = {INPUT: batch} | session.run({INPUT: batch}, session.outputs)
                for place in places:
                    value = np.moveaxis(values[place[0]], place[1], 1)
                    share = len(batch) / seen * typical
                    ranges[place] = _update(ranges.get(place), value, share, drawn.get(place))
        for place, pixels in drawn.items():
            _correlate(ranges[place], pixels)
    return {**known, **ranges}


def _update(seen: Range | None, value: Array, share: float, drawn: list[Array] | None) -> Range:
    """`value` has its channels second, and counts for this `share` of the averages."""
    rows = value.reshape(*value.shape[:2], -1)
    low, high = rows.min((0, 2)), rows.max((0, 2))
    power = np.einsum("ncp,ncp->c", rows, rows).astype(np.float64) / rows[:, 0].size
    seen = seen or Range(low, high, np.zeros(len(low)), power, power)
    seen.low, seen.high = np.minimum(seen.low, low), np.maximum(seen.high, high)
    seen.peak = np.maximum(seen.peak, power)
    if not share:
        return seen
    seen.mean = seen.mean + share * (np.einsum("ncp->c", rows) / rows[:, 0].size - seen.mean)
    seen.power = seen.power + share * (power - seen.power)
    if drawn is not None and len(low) <= _MOST_CORRELATED:
        count = seen.rows + sum(map(len, drawn))
        at = np.random.default_rng(count).permutation(rows.shape[2])[:_PIXELS]
        drawn.append((some := rows[:, :, at]).transpose(0, 2, 1).reshape(-1, len(low)))
        if count - seen.rows >= _PIXELS_AT_ONCE:
            _correlate(seen, drawn)
        if rows.shape[2] > 1:
            step = np.square(some - rows[:, :, at - 1]).mean()
            spread = max(float((seen.power - seen.mean**2).mean()), 1e-30)
            seen.likeness += share * (float(np.clip(1 - step / (2 * spread), 0, 1)) - seen.likeness)
    return seen


def _correlate(seen: Range, drawn: list[Array]) -> None:
    """Take these pixels into the channels' products, and forget them."""
    if drawn:
        pixels, before = np.concatenate(drawn), seen.rows
        drawn.clear()
        seen.rows += len(pixels)
        moment = pixels.T @ pixels / seen.rows
        seen.moment = moment if seen.moment is None else moment + seen.moment * (before / seen.rows)
