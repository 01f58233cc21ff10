"""The export, top to bottom."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import msgspec
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor, nn

from polu_export.compiler.fast import make_fast
from polu_export.compiler.int8.search import divide_data, quantize_within
from polu_export.data.open import open_dataset
from polu_export.data.synthetic import synthetic_inputs
from polu_export.errors import MismatchError, PoluError, explained
from polu_export.formats.pt2 import save_pt2
from polu_export.formats.torchscript import save_torchscript
from polu_export.frontend.load import Model, open_source
from polu_export.frontend.source import Hints, Source
from polu_export.frontend.trace import Traced, example_for, trace
from polu_export.graph.layers import VARIANT_KEY
from polu_export.graph.tools import serialize
from polu_export.package import manifest as names
from polu_export.package.manifest import File, Manifest
from polu_export.package.readme import package_readme
from polu_export.package.results import Report
from polu_export.package.write import staged
from polu_export.parity.gate import REAL_IMAGES, Gate, make_real
from polu_export.parity.golden import int8_golden, make_golden, save_golden
from polu_export.runtime.session import CPU
from polu_export.util.arrays import Array
from polu_export.util.files import checksum
from polu_export.util.progress import progress
from polu_export.util.quiet import quiet


@dataclass(frozen=True)
class Options:
    """What to write. Each field is a flag of `polu-export`."""

    onnx: bool = False
    int8: bool = False
    torchscript: bool = False
    pt2: bool = False
    data: str | os.PathLike[str] | None = None
    max_drop: float = 0.5
    compact: bool = False

    @property
    def models(self) -> list[str]:
        with_onnx = self.onnx or self.int8 or not (self.torchscript or self.pt2)
        wanted = {
            names.PLAIN: with_onnx,
            names.FAST: with_onnx,
            names.INT8: self.int8,
            names.TORCHSCRIPT: self.torchscript,
            names.PT2: self.pt2,
        }
        return [name for name in wanted if wanted[name]]


def export(
    model: Model,
    example: Tensor | Array | None = None,
    out_dir: str | os.PathLike[str] = "model_export",
    *,
    onnx: bool = False,
    int8: bool = False,
    torchscript: bool = False,
    pt2: bool = False,
    data: str | os.PathLike[str] | None = None,
    max_drop: float = 0.5,
    compact: bool = False,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    classes: Sequence[str] | None = None,
) -> Manifest:
    """Write a verified package for a torch module or a model file.

    Only the shape of `example`, a batch of inputs, is used; our own networks need none. Raises
    `MismatchError` if parity fails and `PoluError` for bad input, and then writes nothing.
    """
    if example is not None and len(getattr(example, "shape", ())) < 2:
        raise PoluError("the example must be one tensor of [batch, ...]")
    shape = None if example is None else tuple(example.shape[1:])
    hints = Hints(input_shape=shape, mean=mean, std=std, classes=classes)
    options = Options(onnx, int8, torchscript, pt2, data, max_drop, compact)
    return write_package(model, hints, Path(out_dir), options)


def write_package(model: Model, hints: Hints, out_dir: Path, options: Options) -> Manifest:
    int8_data = divide_data(options.data, options.max_drop) if options.int8 else None
    dataset = int8_data.held_out if int8_data else None
    if dataset is None and options.data is not None:
        dataset = open_dataset(options.data, "test", or_other=True)
    source = open_source(model, hints)
    with staged(out_dir) as folder:
        with progress("Exporting"):
            traced = trace(source)
            contract = traced.contract
            variant = traced.canonical.model.metadata_props.get(VARIANT_KEY)
            if hints.variant not in (None, variant):
                raise PoluError(
                    f"--variant is {hints.variant}, but the network has {variant or 'no'} PoLU"
                )
            golden = make_golden(traced.reference.run, synthetic_inputs(contract.shape))
        real = dataset and make_real(traced.reference.run, dataset.sample(REAL_IMAGES), contract)
        gate = Gate(traced.reference, real or None, allowances=None)

        report, int8, goldens = Report(traced.reference.name, CPU, ()), None, {}
        for name in options.models:
            path = folder / name
            if name == names.INT8:
                assert int8_data
                quantized, int8 = quantize_within(traced.canonical.model, int8_data, contract)
                _save_onnx(quantized, path)
                gate, goldens[name] = replace(gate, int8=int8), int8_golden(path, golden)
            else:
                _save_float(source, traced, path, options.compact)
            result = gate.verify(path, goldens.get(name, golden))
            if result.problem:
                raise MismatchError(
                    f"{name} fails parity, so nothing was written: {result.problem}"
                )
            report = msgspec.structs.replace(report, files=(*report.files, result))

        save_golden(folder / names.GOLDEN, golden, goldens.get(names.INT8))
        (folder / names.README).write_text(package_readme(options.models, contract), "utf-8")
        paths = [folder / name for name in (*options.models, names.GOLDEN, names.README)]
        manifest = Manifest(
            written_with={"polu-export": version("polu-export")}
            | {m.__name__: str(m.__version__) for m in (torch, onnx, onnxruntime)},
            contract=contract,
            variant=variant,
            architecture=msgspec.to_builtins(source.architecture),
            near_misses=tuple(traced.canonical.near_misses),
            files={path.name: File(checksum(path), path.stat().st_size) for path in paths},
            int8=int8,
            parity=report,
        )
        (folder / names.MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
    return manifest


def _save_float(source: Source, traced: Traced, path: Path, compact: bool) -> None:
    with quiet(), explained(f"cannot write {path.name}"):
        if path.suffix == ".onnx":
            model = traced.canonical.model
            _save_onnx(make_fast(model, compact) if path.name == names.FAST else model, path)
        elif path.name == names.PT2 and traced.program and not source.batch:
            save_pt2(traced.program, path)
        elif path.name == names.TORCHSCRIPT and isinstance(source.network, nn.Module):
            save_torchscript(source.network, example_for(source), path)
        else:
            raise PoluError(f"{path.name} cannot be made from this kind of file: pass a checkpoint")


def _save_onnx(model: ir.Model, path: Path) -> None:
    with explained(f"cannot write {path.name}"):
        content = serialize(model)
        onnx.checker.check_model(content, full_check=True)
        path.write_bytes(content)
