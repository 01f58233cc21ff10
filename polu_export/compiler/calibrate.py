"""The range and the mean of each channel of a graph's values, on real images."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from polu_export.errors import explained
from polu_export.graph.tools import serialize
from polu_export.runtime.backends.onnx import Session
from polu_export.util.arrays import INPUT, Array, Floats, other_axes
from polu_export.util.progress import progress


@dataclass(frozen=True)
class Range:
    low: Array
    high: Array
    mean: Array


def calibrate(model: ir.Model, names: Iterable[str], batches: Iterable[Floats]) -> dict[str, Range]:
    """Keeps three numbers per channel, so memory does not grow with the images."""
    model, wanted = model.clone(), set(names)
    found = [v for node in model.graph for v in node.outputs if v.name in wanted]
    model.graph.outputs[:] = found or list(model.graph.outputs)
    ranges: dict[str, Range] = {}
    with progress("Calibrating"), explained("cannot calibrate"):
        session, seen = Session(serialize(model)), 0
        for batch in batches:
            seen += len(batch)
            values = {INPUT: batch} | session.run({INPUT: batch}, session.outputs)
            for name, value in values.items():
                axes = other_axes(value)
                new = Range(value.min(axes), value.max(axes), value.mean(axes))
                old = ranges.get(name, new)
                ranges[name] = Range(
                    np.minimum(old.low, new.low),
                    np.maximum(old.high, new.high),
                    old.mean + (new.mean - old.mean) * (len(batch) / seen),
                )
    return ranges
