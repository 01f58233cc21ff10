"""`model.native.so` and `model.native-int.so`."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import msgspec
import onnx_ir as ir

from polu_export.compiler.calibrate import Range, calibrate
from polu_export.compiler.job import Built, Job
from polu_export.compiler.linear import linear_weights
from polu_export.compiler.native.convolutions import Convolver
from polu_export.compiler.native.describe import describe
from polu_export.compiler.native.emulation import emulate, find_emulator
from polu_export.compiler.native.linking import header, link
from polu_export.compiler.native.program import make_program
from polu_export.compiler.native.reading import for_one_input, read_graph
from polu_export.compiler.native.toolchain import Toolchain, host_target
from polu_export.graph.layers import LAYERS_KEY, decode_layers
from polu_export.package.artifacts import Artifact
from polu_export.runtime.engine import open_engine
from polu_export.util.arrays import Floats


@dataclass
class Builder:
    """Makes libraries of one network, and keeps their kernels for the next."""

    job: Job
    artifact: Artifact
    model: ir.Model
    tools: dict[str, Toolchain]  # for this machine, and for the target if that is another
    ranges: dict[str, Range] | None = None
    in_8_bits: list[str] = field(default_factory=list)  # in the last library

    def calibrate(self, batches: Iterable[Floats]) -> None:
        """From now on, products are in integers."""
        inputs = (node.inputs[0] for node in self.model.graph if linear_weights(node))
        names = [str(value.name) for value in inputs if value]
        self.ranges = calibrate(self.model, names, (x[None] for batch in batches for x in batch))

    def library(self, spared: Sequence[str] = (), target: str | None = None) -> bytes:
        contract, lossy = self.job.contract, self.ranges is not None
        # Plain ARMv8 cannot multiply unsigned bytes by signed ones.
        on_x86 = (self.job.options.target or host_target()) == "x86-64"
        convolve = Convolver(self.job.options.compact, self.ranges, spared, on_x86)
        program = make_program(read_graph(self.model, contract, convolve, rough=lossy))
        self.in_8_bits = convolve.in_8_bits
        values = (value for node in self.model.graph for value in node.outputs)
        ranks = {str(value.name): len(value.shape or ()) for value in values}
        layers = decode_layers(self.model.metadata_props.get(LAYERS_KEY, "[]"))
        description = describe(program, contract, layers, ranks, lossy)
        tools = self.tools[target or host_target()]
        return link(program, contract, description, self.artifact.name, tools)

    def finish(self, spared: Sequence[str] = ()) -> Built:
        target, contract = self.job.options.target or host_target(), self.job.contract
        companions = dict.fromkeys(self.artifact.companions, header(contract).encode())
        built = Built(self.library(spared, target), companions=companions)
        if target == host_target():
            return built
        run: Callable[..., Floats] = partial(emulate, built.content, self.artifact.name, contract)
        return replace(built, stand_in=self.library(spared), emulated=partial(run, target))


@contextmanager
def open_builder(job: Job, artifact: Artifact) -> Iterator[Builder]:
    with ExitStack() as stack:
        tools = {
            target: Toolchain(target, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            for target in {host_target(), job.options.target or host_target()}
        }
        for target in tools.keys() - {host_target()}:
            find_emulator(target)
        yield Builder(job, artifact, for_one_input(job.model, job.contract.shape), tools)


def build_float(job: Job, artifact: Artifact) -> Built:
    with open_builder(job, artifact) as builder:
        return builder.finish()


def build_int(job: Job, artifact: Artifact) -> Built:
    """Past the budget, the layers that suffer most in 8 bits get 16."""
    assert job.budget
    with open_builder(job, artifact) as builder:
        builder.calibrate(job.budget.batches())
        builder.library()
        layers = builder.in_8_bits

        def spared(narrowed: Sequence[str]) -> list[str]:
            return [name for name in layers if name not in narrowed]

        kept, result = job.budget.search(
            layers, len(layers), lambda some: open_engine(artifact, builder.library(spared(some)))
        )
        result = msgspec.structs.replace(result, kept_in_16_bits=tuple(kept))
        accuracy = job.budget.require(artifact.key, result)
        return replace(builder.finish(kept), accuracy=accuracy)
