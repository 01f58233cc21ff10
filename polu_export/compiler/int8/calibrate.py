"""The range and the mean of each channel of each value that may be coded, on real images."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from polu_export.compiler.int8.operators import activation_of, linear_weights
from polu_export.compiler.int8.parameters import Range
from polu_export.graph.tools import serialize
from polu_export.runtime.session import open_session
from polu_export.util.arrays import INPUT, Floats, other_axes


def calibrate(model: ir.Model, batches: Iterable[Floats]) -> dict[str, Range]:
    """Keeps three numbers per channel, so memory does not grow with the images."""
    model = model.clone()
    nodes = [node for node in model.graph if linear_weights(node) or activation_of(node)]
    ends = {value for node in nodes for value in (node.inputs[0], node.outputs[0])}
    outputs = [value for node in model.graph for value in node.outputs if value in ends]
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
