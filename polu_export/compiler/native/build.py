"""`model.native.so` and `model.native-int.so`."""

import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from polu_export.compiler.calibrate import calibrate
from polu_export.compiler.integers import Integers
from polu_export.compiler.job import Built, Job
from polu_export.compiler.native.describe import describe
from polu_export.compiler.native.emulation import emulate, find_emulator
from polu_export.compiler.native.linking import header, link
from polu_export.compiler.native.nodes import Node
from polu_export.compiler.native.operators.products import Convolver
from polu_export.compiler.native.operators.site import Reading
from polu_export.compiler.native.program import make_program
from polu_export.compiler.native.reading import for_one_input, read_graph
from polu_export.compiler.native.toolchain import Toolchain
from polu_export.graph.layers import LAYERS_KEY, decode_layers
from polu_export.package.artifacts import Artifact
from polu_export.package.targets import TARGETS, Target, host_target
from polu_export.runtime.engine import open_engine
from polu_export.util.arrays import Floats


@dataclass
class Builder:
    """Makes libraries of one network, and keeps their kernels for the next."""

    job: Job
    artifact: Artifact
    model: ir.Model
    target: Target
    tools: dict[Target, Toolchain]  # for this machine, and for the target if that is another
    integers: Integers | None = None

    def calibrate(self, batches: Iterable[Floats], extremes: Iterable[Floats] = ()) -> None:
        """From now on, products are in integers."""
        usual, rare = ((x[None] for batch in some for x in batch) for some in (batches, extremes))
        self.integers = Integers(calibrate(self.model, (), usual, rare, self.job.ranges))

    def read(self, spared: Collection[str] = ()) -> tuple[Node, Convolver, Reading]:
        """The output node, what has chosen each layer's form, and each value's view."""
        compact, has_bytes = self.job.options.compact, self.target.multiplies_bytes
        convolve = Convolver(compact, self.integers, spared, has_bytes, self.artifact.lossy)
        reading = Reading(convolve, bool(self.integers))
        output = read_graph(self.model.graph, self.job.contract, reading)
        convolve.finish(output)
        return output, convolve, reading

    def library(self, spared: Collection[str] = (), target: Target | None = None) -> bytes:
        """By default, for this machine."""
        (output, _, reading), contract = self.read(spared), self.job.contract
        program, views = (
            make_program(output, reading.rough),
            {str(v.name): x for v, x in reading.views.items()},
        )
        layers = decode_layers(self.model.metadata_props.get(LAYERS_KEY, "[]"))
        description = describe(program, contract, layers, views, reading.rough)
        return link(program, contract, description, self.tools[target or host_target()])

    def finish(self, own: bytes, spared: Collection[str] = ()) -> Built:
        """`own` is the library for this machine."""
        contract = self.job.contract
        companions = dict.fromkeys(self.artifact.companions, header(contract).encode())
        if self.target == host_target():
            return Built(own, companions=companions)
        content = self.library(spared, self.target)
        run = partial(emulate, content, self.artifact.name, contract, self.target)
        return Built(content, companions=companions, stand_in=own, emulated=run)


@contextmanager
def open_builder(job: Job, artifact: Artifact) -> Iterator[Builder]:
    target = TARGETS.get(job.options.target or "") or host_target()
    with ExitStack() as stack:
        tools = {
            each: Toolchain(each, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            for each in {host_target(), target}
        }
        if target != host_target():
            find_emulator(target)
        yield Builder(job, artifact, for_one_input(job.model, job.contract.shape), target, tools)


def build_float(job: Job, artifact: Artifact) -> Built:
    with open_builder(job, artifact) as builder:
        return builder.finish(builder.library())


def build_int16(job: Job, artifact: Artifact) -> Built:
    built = build_float(job, artifact)
    if job.budget is None:
        return built
    result = job.budget.judge(open_engine(artifact, built.stand_in or built.content))
    return replace(built, accuracy=job.budget.require(artifact.key, result))


def build_int(job: Job, artifact: Artifact) -> Built:
    """Past the budget, the layers that suffer most in 8 bits get 16."""
    budget = job.budget
    assert budget
    with open_builder(job, artifact) as builder:
        builder.calibrate(budget.batches(), budget.extremes())
        layers, integers = builder.read()[1].in_8_bits, builder.integers
        assert integers
        noise = {layer.name: layer.spread(integers.usual_noise(layer)) for layer in layers}
        coarse = [layer.name for layer in layers if integers.is_too_coarse(layer)]
        content, result = budget.search(
            artifact, builder.model, noise, coarse, len(layers), builder.library, "kept_in_16_bits"
        )
        built = builder.finish(content, result.kept_in_16_bits)
        return replace(built, accuracy=result, noise=builder.read(result.kept_in_16_bits)[1].noise)
