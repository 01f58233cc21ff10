"""What a builder is given and what it gives, and the two plainest builders."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import TapeBuilder

from polu_export.compiler.budget import Budget
from polu_export.compiler.calibrate import Place, Range
from polu_export.compiler.fast import make_fast
from polu_export.compiler.options import CompileOptions
from polu_export.graph.layers import LAYERS_KEY, decode_layers
from polu_export.graph.operators import is_quantized
from polu_export.graph.protos import FLOAT_INPUT
from polu_export.graph.tools import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, literal, serialize
from polu_export.package.artifacts import Artifact
from polu_export.package.contract import CONTRACT_KEY, Contract
from polu_export.package.results import LossyResult
from polu_export.util.arrays import INPUT, Array, Runner


@dataclass(frozen=True)
class Built:
    content: bytes
    accuracy: LossyResult | None = None
    noise: dict[str, Array] | None = None  # the most that its rounding steps give each layer
    companions: dict[str, bytes] = field(default_factory=dict)
    # For a file that this machine cannot run: the same program for this machine, which the gate
    # runs in its place, and a slow way to run the file itself.
    stand_in: bytes | None = None
    emulated: Runner | None = None


@dataclass
class Job:
    model: ir.Model  # the graph of `model.onnx`, which takes floats; builders change only copies
    contract: Contract
    options: CompileOptions = field(default_factory=CompileOptions)
    budget: Budget | None = None  # set if there are images to judge lossy files by
    ranges: dict[Place, Range] = field(default_factory=dict)  # of `model`'s values, on those images

    def keep(self, ranges: Mapping[Place, Range]) -> None:
        """For the next builder. Only a layer's name means the same in every rewritten graph."""
        layers = decode_layers(self.model.metadata_props.get(LAYERS_KEY, "[]"))
        own = {INPUT, *(layer.name for layer in layers)}
        self.ranges |= {place: seen for place, seen in ranges.items() if place[0] in own}

    def finish(self, model: ir.Model) -> bytes:
        """A graph as a file: it takes what the contract says, and carries the contract."""
        model = model.clone()
        model.metadata_props[CONTRACT_KEY] = self.contract.to_json()
        if not self.contract.dynamic_size:  # A view may hide these sizes from shape inference.
            model.graph.outputs[0].shape = ir.Shape(["batch", *self.contract.output_shape])
        if self.contract.dtype == "uint8":
            _take_bytes(model.graph)
        return serialize(model)

    @cached_property
    def fast(self) -> bytes:
        if is_quantized(self.model.graph):  # It is as its maker tuned it.
            return self.finish(self.model)
        return self.finish(make_fast(self.model, self.options.compact))


def build_plain(job: Job, artifact: Artifact) -> Built:
    return Built(job.finish(job.model))


def build_fast(job: Job, artifact: Artifact) -> Built:
    return Built(job.fast)


def _take_bytes(graph: ir.Graph) -> None:
    op: Any = TapeBuilder()
    floats = graph.inputs[0]
    assert floats.shape
    pixels = ir.val(INPUT, ir.DataType.UINT8, ir.Shape([floats.shape[i] for i in TO_CHANNELS_LAST]))
    moved = op.Cast(op.Transpose(pixels, perm=TO_CHANNELS_FIRST), to=ir.DataType.FLOAT)
    scaled = op.Div(moved, literal(op, 255, np.float32))
    for i, node in enumerate(op.nodes):
        node.name = node.outputs[0].name = f"{INPUT}@{i}"
    scaled.name = FLOAT_INPUT
    floats.replace_all_uses_with(scaled)
    graph.inputs[0] = pixels
    graph[0].prepend(op.nodes)
