"""The range and the mean of each channel of each value, on real images."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from polu_export.arrays import INPUT, Array, Floats, other_axes
from polu_export.graph.tools import serialize
from polu_export.runtime.session import open_session


@dataclass(frozen=True)
class Range:
    low: Array
    high: Array
    mean: Array


def calibrate(model: ir.Model, names: set[str], batches: Iterable[Floats]) -> dict[str, Range]:
    """Keeps three numbers per channel, so memory does not grow with the images."""
    model = model.clone()
    outputs = [value for node in model.graph for value in node.outputs if value.name in names]
    model.graph.outputs[:] = outputs
    session = open_session(serialize(model))
    order = [INPUT, *(str(value.name) for value in outputs)]
    ranges: dict[str, Range] = {}
    for seen, batch in enumerate(batches):
        for name, value in zip(order, [batch, *session.run(None, {INPUT: batch})], strict=True):
            axes = other_axes(value)
            new = Range(value.min(axes), value.max(axes), value.mean(axes))
            old = ranges.get(name, new)
            ranges[name] = Range(
                np.minimum(old.low, new.low),
                np.maximum(old.high, new.high),
                old.mean + (new.mean - old.mean) / (seen + 1),
            )
    return ranges
