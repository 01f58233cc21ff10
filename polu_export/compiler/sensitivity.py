"""Which layers' noise reaches the outputs most."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from polu_export.graph.tools import known_sizes, serialize
from polu_export.runtime.backends.onnx import Session
from polu_export.util.arrays import INPUT, Array, Floats
from polu_export.util.progress import progress


def by_sensitivity(model: ir.Model, noise: Mapping[str, Array], x: Floats) -> list[str]:
    """First the layer that moves the outputs most when it alone is given its `noise`."""
    model, random = model.clone(), np.random.default_rng(0)
    values = {str(v.name): v for node in model.graph for v in node.outputs if v.name in noise}
    for name, value in values.items():
        model.graph.inputs.append(given := ir.val(f"{name}@noise", ir.DataType.FLOAT))
        uses, added = list(value.uses()), ir.node("Add", [value, given])
        model.graph.insert_after(value.producer(), added)  # type: ignore[arg-type]
        for node, place in uses:
            node.replace_input_with(place, added.outputs[0])
        if value.is_graph_output():
            model.graph.outputs[0] = added.outputs[0]
    session = Session(serialize(model))
    quiet = {f"{name}@noise": np.zeros(1, np.float32) for name in values}

    def run(changed: Mapping[str, Array]) -> Array:
        runs = (session.run(quiet | {**changed, INPUT: one[None]}, session.outputs) for one in x)
        return np.concatenate([found[session.outputs[0]] for found in runs])

    expected, moved = run({}), {}
    with progress("Ranking layers", len(values)) as advance:
        for name, value in values.items():
            drawn = random.standard_normal(known_sizes(value), np.float32) * noise[name]
            found = run({f"{name}@noise": drawn.astype(np.float32)})
            moved[name] = float(np.nan_to_num(np.square(found - expected)).mean())
            advance(1)
    return sorted(moved, key=lambda name: -moved[name])
