"""The native libraries and the WebAssembly modules."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import onnx_ir as ir

from polu_export.compiler.calibrate import Place, Range, calibrate
from polu_export.compiler.integers import Integers
from polu_export.compiler.job import Built, Job
from polu_export.compiler.linear import Linear
from polu_export.compiler.native.describe import describe
from polu_export.compiler.native.emulation import emulate
from polu_export.compiler.native.linking import header, link, source
from polu_export.compiler.native.nodes import Node
from polu_export.compiler.native.operators.products import Convolver
from polu_export.compiler.native.operators.site import Reading
from polu_export.compiler.native.precisions import BYTE_FORMS
from polu_export.compiler.native.program import make_program
from polu_export.compiler.native.reading import for_one_input, read_graph
from polu_export.compiler.native.toolchain import Toolchain
from polu_export.data.synthetic import synthetic_inputs
from polu_export.graph.layers import LAYERS_KEY, decode_layers
from polu_export.package.artifacts import Artifact
from polu_export.package.targets import WASM, chosen_target, host_target
from polu_export.util.arrays import Floats


@dataclass
class Builder:
    """Makes libraries of one network, and keeps their kernels for the next."""

    job: Job
    artifact: Artifact
    model: ir.Model
    tools: Toolchain
    runnable: Toolchain  # the same or, if this machine cannot run their files, its own
    integers: Integers | None = None

    def calibrate(self, batches: Iterable[Floats], extremes: Iterable[Floats] = ()) -> None:
        """From now on, products are in integers."""
        usual, rare = ((x[None] for batch in some for x in batch) for some in (batches, extremes))
        self.integers = Integers(calibrate(self.model, (), usual, rare, self.job.ranges))

    def read(
        self, spared: Collection[str] = (), tools: Toolchain | None = None
    ) -> tuple[Node, Convolver, Reading]:
        """The output node, what has chosen each layer's form, and each value's view."""
        # A stand-in has bytes where the real library has, in the form that its own CPU takes.
        own = (tools or self.runnable).target.byte_inputs
        form = self.tools.target.byte_inputs and BYTE_FORMS[own or "unsigned"]
        compact = self.job.options.compact
        in_shorts = self.artifact.lossy
        convolve = Convolver(compact, self.integers, spared, form, in_shorts, self._usual_size)
        reading = Reading(convolve, bool(self.integers))
        output = read_graph(self.model.graph, self.job.contract, reading)
        convolve.finish(output)
        return output, convolve, reading

    def _usual_size(self, layer: Linear) -> float:
        return float(self._made_up[layer.source].power.mean() ** 0.5)

    @cached_property
    def _made_up(self) -> dict[Place, Range]:
        return calibrate(self.model, (), [synthetic_inputs(self.job.contract.shape)[:1]])

    def library(self, spared: Collection[str] = ()) -> bytes:
        """One that this machine can run."""
        return self.link(spared, self.runnable)[0]

    def link(self, spared: Collection[str], tools: Toolchain) -> tuple[bytes, bool]:
        """A library, and whether any of its products are in integers."""
        (output, _, reading), contract = self.read(spared, tools), self.job.contract
        program = make_program(output, reading.rough)
        views = {str(value.name): view for value, view in reading.views.items()}
        layers = decode_layers(self.model.metadata_props.get(LAYERS_KEY, "[]"))
        description = describe(program, contract, layers, views, reading.rough)
        name = str(Path(self.artifact.name).with_suffix(tools.target.system.suffix))
        content = link(program, contract, self.job.identity, description, tools, name)
        return content, program.in_integers

    def finish(self, runnable: bytes, spared: Collection[str] = ()) -> Built:
        if self.tools is self.runnable:
            return Built(runnable, companions=self._companions())
        content, in_integers = self.link(spared, self.tools)
        run = partial(emulate, self.tools, self.artifact.name, in_integers, self.job.contract)
        return Built(content, companions=self._companions(), stand_in=runnable, emulated=run)

    def _companions(self) -> dict[str, bytes]:
        def content(name: str) -> bytes:
            if name.endswith(".h"):
                return header(self.job.contract, self.job.identity).encode()
            if self.tools.target is WASM:
                return source(name, "web").encode()
            return (self.tools.folder / name).read_bytes()  # The linker has written it.

        return {name: content(name) for name in self.artifact.companions}


def open_builder(job: Job, artifact: Artifact) -> Builder:
    target = runnable = WASM
    if artifact.system is not WASM.system:
        target, runnable = chosen_target(job.options.target), host_target()
    tools = {each: Toolchain(each) for each in {target, runnable}}
    model = for_one_input(job.model, job.contract.shape)
    return Builder(job, artifact, model, tools[target], tools[runnable])


def build_float(job: Job, artifact: Artifact) -> Built:
    """Or in 16 bits, if the artifact is lossy."""
    builder = open_builder(job, artifact)
    return job.judged(artifact, builder.finish(builder.library()))


def build_int(job: Job, artifact: Artifact) -> Built:
    """Past the budget, the layers that suffer most in 8 bits get 16."""
    budget = job.budget
    assert budget
    builder = open_builder(job, artifact)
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
