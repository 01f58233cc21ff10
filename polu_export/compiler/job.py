"""What a builder is given and what it gives, and the two plainest builders."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from polu_export.compiler.budget import Budget
from polu_export.compiler.calibrate import Place, Range
from polu_export.compiler.fast import make_fast
from polu_export.compiler.inputs import take_bytes, take_pictures
from polu_export.compiler.options import CompileOptions
from polu_export.graph.layers import LAYERS_KEY, decode_layers
from polu_export.graph.operators import is_quantized
from polu_export.graph.tools import serialize
from polu_export.package.artifacts import Artifact
from polu_export.package.contract import CONTRACT_KEY, Contract
from polu_export.package.results import LossyResult
from polu_export.runtime.engine import open_engine
from polu_export.util.arrays import INPUT, Array, Runner


@dataclass(frozen=True)
class Built:
    content: bytes
    accuracy: LossyResult | None = None
    noise: dict[str, Array] | None = None  # the most that its rounding steps give each layer
    companions: dict[str, bytes] = field(default_factory=dict)
    # For a file that this machine cannot run: the same program for this machine, which the gate
    # runs in its place, and a slower way to run each variant of the file itself.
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
            take_bytes(model.graph)
        if self.contract.resizes:
            take_pictures(model, self.contract)
        return serialize(model)

    def judged(self, artifact: Artifact, built: Built) -> Built:
        """With its accuracy, if it is lossy and there are pictures."""
        if self.budget is None or not artifact.lossy:
            return built
        result = self.budget.judge(open_engine(artifact, built.stand_in or built.content))
        return replace(built, accuracy=self.budget.require(artifact.key, result))

    @cached_property
    def identity(self) -> str:
        """The same for all of a package's files, and for no other network's."""
        return hashlib.sha256(self.finish(self.model)).hexdigest()[:16]

    @cached_property
    def fast(self) -> bytes:
        if is_quantized(self.model.graph):  # It is as its maker tuned it.
            return self.finish(self.model)
        return self.finish(make_fast(self.model, self.options.compact))


def build_plain(job: Job, artifact: Artifact) -> Built:
    return Built(job.finish(job.model))


def build_fast(job: Job, artifact: Artifact) -> Built:
    return Built(job.fast)
