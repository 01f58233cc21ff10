"""The export, top to bottom."""

import os
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from polu_export.api.options import ExportOptions
from polu_export.api.torch_files import SourceJob
from polu_export.api.writer import Writer
from polu_export.compiler.budget import Budget, divide_data
from polu_export.compiler.options import CompileOptions
from polu_export.data.dataset import Dataset
from polu_export.data.open import DataSource, take_data
from polu_export.data.tensors import read_tensors
from polu_export.errors import PoluError, warn
from polu_export.frontend.hints import Hints
from polu_export.frontend.resolve import open_source
from polu_export.frontend.source import Model
from polu_export.frontend.trace import Traced, trace
from polu_export.graph.layers import VARIANT_KEY
from polu_export.package.artifacts import FAST, FLAGS, Artifact, chosen
from polu_export.package.example import example_files
from polu_export.package.manifest import Manifest
from polu_export.package.targets import TARGETS, chosen_target, host_target
from polu_export.package.write import listed_files, staged
from polu_export.parity.gate import Gate
from polu_export.parity.golden import make_goldens
from polu_export.parity.real import make_real
from polu_export.runtime.engine import find_backend, open_engine
from polu_export.util.arrays import Array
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
        writer = Writer(folder, gate, make_goldens(traced.reference, contract))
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
