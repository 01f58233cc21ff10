"""`model.int8.onnx`: the int8 graph that stays within the accuracy budget."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from polu_export.compiler.calibrate import Range, calibrate
from polu_export.compiler.fast import SHARED
from polu_export.compiler.int8.gain import worthwhile
from polu_export.compiler.int8.operators import activation_of, is_quantizable
from polu_export.compiler.int8.rebuild import build_int8
from polu_export.compiler.job import Built, Job
from polu_export.errors import PoluError
from polu_export.graph.rules import transformed
from polu_export.graph.tools import set_input_shape
from polu_export.package.artifacts import Artifact
from polu_export.util.arrays import Floats


def prepare(
    model: ir.Model, batches: Iterable[Floats], shape: Sequence[int] | None = None
) -> tuple[ir.Model, dict[str, Range], list[str]]:
    """The graph to quantise, its ranges on `batches`, and the layers that are to be int8.

    A graph whose size is free needs the `shape` of one input.
    """
    model = transformed(model, SHARED)
    if shape:
        set_input_shape(model, ir.Shape(["batch", *shape]))
    if not any(map(is_quantizable, model.graph)):
        raise PoluError("the network has no convolution or hidden dense layer to quantise")
    nodes = [node for node in model.graph if is_quantizable(node) or activation_of(node)]
    ends = (
        str(value.name) for node in nodes for value in (node.inputs[0], node.outputs[0]) if value
    )
    return model, calibrate(model, ends, batches), worthwhile(model)


def build(job: Job, artifact: Artifact) -> Built:
    """Past the budget, up to half of the layers stay in float."""
    assert job.budget
    free = job.model.graph.inputs[0].shape if job.contract.dynamic_size else None
    model, ranges, layers = prepare(
        job.model, job.budget.batches(), job.contract.shape if free else None
    )

    def make(narrowed: Sequence[str]) -> bytes:
        return job.finish(build_int8(model, ranges, narrowed, job.options.compact, free))

    return Built(*job.budget.search(artifact, layers, len(layers) // 2, make, "kept_in_float"))
