"""`model.int8.onnx`: the int8 graph that stays within the accuracy budget."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from polu_export.compiler.calibrate import calibrate
from polu_export.compiler.fast import SHARED
from polu_export.compiler.int8.gain import worthwhile
from polu_export.compiler.int8.operators import activation_of
from polu_export.compiler.int8.rebuild import build_int8
from polu_export.compiler.integers import Integers
from polu_export.compiler.job import Built, Job
from polu_export.compiler.linear import Linear
from polu_export.errors import MismatchError, PoluError, warn
from polu_export.graph.rules import transformed
from polu_export.graph.tools import set_input_shape
from polu_export.package.artifacts import Artifact
from polu_export.util.arrays import Array, Floats

_SMALL = 4096  # A last layer with fewer weights stays exact.


def prepare(
    model: ir.Model,
    batches: Iterable[Floats],
    extremes: Iterable[Floats] = (),
    shape: Sequence[int] | None = None,
) -> tuple[ir.Model, Integers, list[str], list[str]]:
    """The graph to quantise, its ranges, the layers to compute in int8, and those to store so.

    A graph whose size is free needs the `shape` of one input.
    """
    model = transformed(model, SHARED)
    if shape:
        set_input_shape(model, ir.Shape(["batch", *shape]))
    every = [layer for node in model.graph if (layer := Linear.of(node))]
    # Eight bits in the layer that gives the logits would make ties between classes.
    hidden = [layer for layer in every if not layer.node.outputs[0].is_graph_output()]
    computed = worthwhile(model, hidden)
    stored = [
        x.name for x in every if x.name not in computed and (x in hidden or x.kernel.size > _SMALL)
    ]
    if not computed + stored:
        raise PoluError("the network has no convolution or hidden dense layer to quantise")
    nodes = filter(activation_of, model.graph)
    ends = (str(value.name) for n in nodes for value in (n.inputs[0], n.outputs[0]) if value)
    return model, Integers(calibrate(model, ends, batches, extremes)), computed, stored


def build(job: Job, artifact: Artifact) -> Built:
    """Past the budget, up to half of the layers stay in float."""
    budget = job.budget
    assert budget
    free = job.model.graph.inputs[0].shape if job.contract.dynamic_size else None
    shape = job.contract.shape if free else None
    model, integers, computed, stored = prepare(
        job.model, budget.batches(), budget.extremes(), shape
    )
    job.keep(integers.ranges)
    layers = [x for n in model.graph if (x := Linear.of(n)) and x.name in (*computed, *stored)]
    coarse = [x.name for x in layers if x.name in computed and integers.is_too_coarse(x)]
    if len(coarse) == len(layers):
        raise MismatchError(f"no layer of {artifact.key} bears 8 bits, so nothing was written")
    peaks: dict[str, Array] = {}

    def make(spared: Sequence[str]) -> bytes:
        kept = ([name for name in names if name not in spared] for names in (computed, stored))
        graph, noise = build_int8(
            model, integers, next(kept), next(kept), job.options.compact, free
        )
        peaks.clear()
        peaks.update(noise)
        return job.finish(graph)

    noise = {layer.name: layer.spread(integers.usual_noise(layer)) for layer in layers}
    most = max(0, len(layers) // 2 - len(coarse))
    content, result = budget.search(artifact, model, noise, coarse, most, make, "kept_in_float")
    if set(computed) <= set(result.kept_in_float):
        warn(f"{artifact.name} computes no layer in integers, so it is smaller but no faster.")
    return Built(content, result, peaks)
