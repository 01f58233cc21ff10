"""The export, top to bottom."""

import hashlib
import os
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import onnx
import onnx_ir as ir
from torch import Tensor

from polu_export.api.environment import versions
from polu_export.api.options import ExportOptions
from polu_export.api.torch_files import SourceJob
from polu_export.compiler.budget import Budget, divide_data
from polu_export.compiler.job import Built, Job
from polu_export.compiler.options import CompileOptions
from polu_export.data.dataset import Dataset
from polu_export.data.open import DataSource, take_data
from polu_export.data.tensors import read_tensors
from polu_export.errors import MismatchError, PoluError, explained, warn
from polu_export.frontend.hints import Hints
from polu_export.frontend.networks.of_onnx import OnnxNetwork
from polu_export.frontend.resolve import open_source
from polu_export.frontend.source import Model, Source
from polu_export.frontend.trace import Traced, trace
from polu_export.graph.layers import VARIANT_KEY, Noise
from polu_export.graph.operators import is_standard
from polu_export.package import triton
from polu_export.package.artifacts import FAST, FLAGS, ONNX, PLAIN, Artifact, chosen
from polu_export.package.example import example_files
from polu_export.package.manifest import GOLDEN, MANIFEST, README, File, Manifest
from polu_export.package.readme import package_readme
from polu_export.package.results import LossyResult, Report
from polu_export.package.targets import TARGETS, chosen_target, host_target
from polu_export.package.write import listed_files, staged
from polu_export.parity.gate import Gate, make_real
from polu_export.parity.golden import (
    MAIN,
    Goldens,
    dump_record,
    make_goldens,
    own_golden,
    within_share,
)
from polu_export.runtime.backends import CPU
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.engine import find_backend, open_engine
from polu_export.runtime.evaluate import top_classes
from polu_export.util.arrays import Array
from polu_export.util.memory import spilled
from polu_export.util.options import refuse_rest, take
from polu_export.util.progress import progress


def export(
    source: Model | None = None,
    example: Tensor | Array | None = None,
    out_dir: str | os.PathLike[str] = "model_export",
    **keywords: Any,
) -> Manifest:
    """Write a verified package for a torch module, a model file or a published model.

    The keywords are the flags of `polu-export`; without a source, `model` is the source. Only the
    shape of `example`, a batch of inputs, is used. Raises `MismatchError` if parity fails and
    `PoluError` for bad input, and then writes nothing.
    """
    if source is None and (source := keywords.pop("model", None)) is None:
        raise PoluError("export needs a module, a file or a published model")
    if example is not None:
        if len(getattr(example, "shape", ())) < 2:
            raise PoluError("the example must be one tensor of [batch, ...]")
        keywords.setdefault("input_shape", example.shape[1:])
    flags = {name for name in FLAGS if keywords.pop(name, False)}
    options, compiling = take(ExportOptions, keywords), take(CompileOptions, keywords)
    hints, in_memory = take(Hints, keywords), not isinstance(options.data, str | os.PathLike | None)
    data = take_data(None if in_memory else options.data, keywords)
    refuse_rest(keywords)
    system = chosen_target(compiling.target).system if "native" in flags else None
    artifacts = chosen(flags | set(FAST.flags if options.triton else ()), system)
    if compiling.max_drop > 100:
        raise PoluError(f"--max-drop must be 0 to 100 points, not {compiling.max_drop}")
    if compiling.target and not system:
        raise PoluError("--target applies only with --native")
    if idle := flags.difference(*(artifact.flags for artifact in artifacts)):
        raise PoluError(f"--{min(idle)} applies only with --{FLAGS[min(idle)].flags[0]}")
    if options.input == "picture" and options.dynamic_size:
        raise PoluError("--input picture resizes each picture to one size: drop --dynamic-size")
    _require_tools(artifacts, compiling.target)
    builders = {a: pkgutil.resolve_name(f"polu_export.{a.builder}") for a in artifacts}

    images = None if in_memory else _open_images(data, artifacts)
    opened = open_source(source, hints)
    inputs = [Path(p) for p in (source, hints.classes) if isinstance(p, str | os.PathLike)]
    with staged(Path(out_dir), inputs) as folder:
        before = listed_files(Path(out_dir))
        with progress("Exporting"):
            traced = trace(opened, options.dynamic_size, options.input)
        contract = traced.contract
        _require_fitting(traced, options, hints)
        if in_memory:
            tensors = read_tensors(options.data, contract.shape, contract.to_pixels, contract.names)
            images = _open_images(tensors, artifacts)
        if traced.reference.quantized and any(a.lossy or a.system for a in artifacts):
            raise PoluError(
                "the source is quantised already: drop --int8, --fp16, --native and --wasm"
            )
        job = SourceJob(traced.canonical.model, contract, compiling, source=opened)
        if images and any(artifact.lossy for artifact in artifacts):
            job.budget = Budget(
                *images, contract, compiling.max_drop, lambda: open_engine(FAST, job.fast)
            )
        real = images and make_real(traced.reference, images[1], contract, few=True)
        gate = Gate(traced.reference, contract, real, fingerprints={})
        writer = _Writer(folder, gate, make_goldens(traced.reference, contract))
        writer.write(example_files(contract, traced.reference.run))
        for artifact, build in builders.items():
            writer.add(artifact, job, build, options.triton)
        manifest = writer.finish(traced, job)
    if dropped := sorted(before - manifest.files.keys()):
        warn(f"Removed {', '.join(dropped)}, which only the earlier package in {out_dir} had.")
    return manifest


def _require_tools(artifacts: Sequence[Artifact], target: str | None) -> None:
    """What the gate will need is named before the work."""
    for artifact in artifacts:
        find_backend(artifact, "install polu-export[native]")
    if target and TARGETS[target] is not host_target():
        from polu_export.compiler.native.emulation import find_emulator

        find_emulator(TARGETS[target])


def _open_images(
    data: DataSource | None, artifacts: Sequence[Artifact]
) -> tuple[Dataset, Dataset] | None:
    """Images to calibrate on, and others to judge by."""
    if any(artifact.needs_data for artifact in artifacts):
        if data is None:
            raise PoluError(
                "--int8 needs real images to calibrate on and be judged by: pass --data"
            )
        return divide_data(data)
    if data is None:
        return None
    held_out = data.open("test", or_other=True)
    return held_out, held_out


def _require_fitting(traced: Traced, options: ExportOptions, hints: Hints) -> None:
    variant = traced.canonical.model.metadata_props.get(VARIANT_KEY)
    if hints.variant not in (None, variant):
        raise PoluError(f"--variant is {hints.variant}, but the network has {variant or 'no'} PoLU")
    if options.input != "float32" or options.data is not None:
        traced.contract.for_pictures()
    if options.input != "float32" and len(traced.contract.shape) != 3:
        raise PoluError(
            f"--input {options.input} needs a network whose input has an axis for its channels"
        )


def _is_standard(source: Source) -> bool:
    return not isinstance(source.network, OnnxNetwork) or is_standard(source.network.model)


class _Writer:
    """Builds each file, puts it through the gate and writes it, one file in memory at a time."""

    def __init__(self, folder: Path, gate: Gate, goldens: Goldens) -> None:
        self.folder, self.gate, self.goldens = folder, gate, goldens
        self.files: dict[str, File] = {}
        self.accuracy: dict[str, LossyResult] = {}
        self.held_to: dict[Artifact, Goldens] = {}
        self.report = Report(gate.reference.name, CPU, ())

    def add(
        self,
        artifact: Artifact,
        job: SourceJob,
        build: Callable[[Job, Artifact], Built],
        for_triton: bool,
    ) -> None:
        with explained(f"cannot write {artifact.name}"), progress(f"Building {artifact.name}"):
            built = build(job, artifact)
            if artifact.format is ONNX and _is_standard(job.source):
                with spilled(built.content) as saved:
                    onnx.checker.check_model(saved, full_check=True)
        goldens = self.goldens if artifact.format.any_size else {MAIN: self.goldens[MAIN]}
        runnable = built.stand_in or built.content
        if artifact.output_error:
            goldens = {MAIN: within_share(goldens[MAIN], artifact.output_error)}
        elif artifact.lossy:
            with open_engine(artifact, runnable) as run:
                goldens = {
                    k: own_golden(run, golden, job.contract) for k, golden in goldens.items()
                }
        noise = None if built.noise is None else Noise(ir.to_proto(job.model), built.noise)
        result = self.gate.verify(artifact, runnable, goldens, built.accuracy, noise=noise)
        if built.emulated:
            emulated = self.gate.verify_emulated(built.emulated, goldens)
            result = msgspec.structs.replace(result, logits=(*result.logits, emulated))
        if result.problem:
            raise MismatchError(
                f"{artifact.name} fails parity, so nothing was written: {result.problem}"
            )
        self.write({artifact.name: built.content} | built.companions)
        if for_triton and artifact.format is ONNX and artifact is not PLAIN:
            dims = Session(built.content, once=True).output_dims
            self.write(triton.repository(artifact, built.content, job.contract, dims))
        self.held_to[artifact] = goldens
        if built.accuracy:
            self.accuracy[artifact.key] = built.accuracy
        files = (*self.report.files, msgspec.structs.replace(result, seconds=0.0, sha256=None))
        self.report = msgspec.structs.replace(self.report, files=files)

    def finish(self, traced: Traced, job: SourceJob) -> Manifest:
        record = dump_record(self.goldens, self.held_to, self.gate.fingerprints or {}, job.contract)
        variant = job.model.metadata_props.get(VARIANT_KEY)
        readme = package_readme([*self.held_to], job.contract, variant is not None)
        self.write({GOLDEN: record, README: readme.encode()})
        manifest = Manifest(
            written_with=versions(),
            source=job.source.origin,
            contract=job.contract,
            variant=variant,
            architecture=msgspec.to_builtins(job.source.network.architecture),
            near_misses=tuple(traced.canonical.near_misses),
            files=self.files,
            top1=self._top1(),
            accuracy=self.accuracy,
            parity=self.report,
        )
        (self.folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        return manifest

    def _top1(self) -> float | None:
        """On the same images as the lossy files', if there are any."""
        if self.accuracy:
            return next(iter(self.accuracy.values())).float_top1
        real, contract = self.gate.real, self.gate.contract
        with suppress(PoluError):
            if real and contract.task in ("classes", "binary"):
                answers = top_classes(real.logits, contract, 1)[:, 0]
                return 100 * float((answers == contract.labels_of(real.dataset)).mean())
        return None

    def write(self, contents: dict[str, bytes]) -> None:
        for name, content in contents.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content)
            self.files[name] = File(hashlib.sha256(content).hexdigest(), len(content))
