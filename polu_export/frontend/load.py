"""From a file, a published name or a live module to a `Source`, as it describes itself."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace as replace_fields
from safetensors.torch import load_file
from torch import Tensor, nn

from polu_export.data.class_names import Classes
from polu_export.errors import PoluError, explained
from polu_export.formats.pickles import load_pickle
from polu_export.formats.pt2 import load_pt2
from polu_export.formats.torchscript import load_torchscript
from polu_export.formats.zips import Notes
from polu_export.frontend import factory, hub, onnx_file, weights
from polu_export.frontend.hints import Hints
from polu_export.frontend.kinds import identify
from polu_export.frontend.source import Model, Source, limit_weights
from polu_export.models import checkpoint
from polu_export.models.architecture import Architecture
from polu_export.models.copying import copy_module
from polu_export.models.modes import set_mode
from polu_export.models.nin import NIN, decode_architecture
from polu_export.package.contract import CONTRACT_KEY, Contract
from polu_export.package.read import is_in_package, open_package
from polu_export.util.files import checksum
from polu_ops import Variant


def load(
    path: str | os.PathLike[str],
    model: str | nn.Module | None = None,
    *,
    weights: str | None = None,
    variant: Variant | None = None,
) -> nn.Module:
    """The network in a file, ready for inference. No code from the file runs.

    For weights that do not describe their network, `model` is that network or names its factory.
    """
    network = _read_path(path, Hints(model, weights=weights, variant=variant)).network
    if not isinstance(network, nn.Module):
        raise PoluError(f"{path} is an ONNX file: run it with onnxruntime or Predictor")
    return network


def read_source(model: Model, hints: Hints) -> Source:
    """The caller's own modules stay on their device, in their mode, with their weights."""
    if isinstance(model, nn.Module):
        return from_module(_copy_of(model))
    if isinstance(hints.model, nn.Module):
        hints = replace(hints, model=_copy_of(hints.model))
    source = _read_path(model, hints)
    if not Path(model).is_file():
        return source
    origin = replace_fields(source.origin, sha256=checksum(Path(model)))
    return replace(_as_in_its_package(source, Path(model), origin.sha256), origin=origin)


def _read_path(path: str | os.PathLike[str], hints: Hints) -> Source:
    kind, name = identify(path), Path(path).name
    if kind not in ("safetensors", "pickle") and (hints.model is not None or hints.weights):
        raise PoluError(f"{path} holds its own network: drop --model and --weights")
    match kind:
        case "hub":
            return hub.read(str(path), hints)
        case "onnx":
            return onnx_file.read_onnx(Path(path))
        case "torchscript":
            module, notes = load_torchscript(Path(path).read_bytes(), name)
            return _noted(from_module(module.float()), notes)
        case "pt2":
            return _from_program(Path(path).read_bytes(), name)
        case "safetensors":
            with explained(f"{path} is cut off or damaged"):
                content = load_file(path)
        case "pickle":
            content = load_pickle(Path(path))
    if checkpoint.is_checkpoint(content) and "program" in content:
        return _from_program(content["program"].numpy().tobytes(), name)
    return _from_weights(content, hints)


def _from_weights(content: Any, hints: Hints) -> Source:
    tensors, network = weights.collect(content), hints.model
    with torch.random.fork_rng([]):  # New layers draw weights that are then replaced.
        if not isinstance(network, nn.Module):
            network = factory.build(network) if network else NIN(_architecture(content, tensors))
    network = network.cpu().float().eval()
    checkpoint.load_weights(network, weights.choose(tensors, network, hints.weights, hints.variant))
    return from_module(network)


def _architecture(content: Mapping[str, Any], tensors: weights.Tensors) -> Architecture:
    if checkpoint.is_checkpoint(content):
        return checkpoint.architecture_of(content)
    for name, (_, tensor) in tensors.items():
        if name.endswith("_extra_state") and tensor.dim() == 1 and len(tensor) < 2**24:
            with explained("the file does not describe a network that we know (pass --model)"):
                return decode_architecture(tensor)
    raise PoluError(
        "the file holds weights but not their architecture: pass --model package.module:factory"
    )


def _copy_of(module: nn.Module) -> nn.Module:
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    limit_weights(tensor.shape for tensor in module.parameters())
    return set_mode(copy_module(module).cpu().float(), training=False)


def from_module(module: nn.Module) -> Source:
    state = module.state_dict()
    limit_weights(tensor.shape for tensor in state.values() if isinstance(tensor, Tensor))
    checkpoint.require_finite(state)
    if not isinstance(module, NIN):
        return Source(module)
    described = module.architecture
    return Source(
        module,
        (3, *described.size),
        any_size=not described.whitens,
        unit_range=True,
        standardizes=True,
        transform=described.transform,
        classes=Classes(described.classes),
        architecture=described,
    )


def _from_program(content: bytes, name: str) -> Source:
    program, notes = load_pt2(content, name)
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(inputs) != 1 or getattr(inputs[0], "dtype", None) != torch.float32:
        raise PoluError("the program must take one float32 tensor")
    batch, *shape = (size if isinstance(size, int) else 0 for size in inputs[0].shape)
    source = from_module(program.module(check_guards=False))
    source = replace(source, shape=tuple(shape) if all(shape) else None, batch=batch or None)
    return _noted(source, notes)


def _noted(source: Source, notes: Notes) -> Source:
    if CONTRACT_KEY not in notes:
        return source
    with explained("the file's contract is damaged"):
        contract = Contract.from_json(notes[CONTRACT_KEY])
    if contract.dtype != "float32":
        raise PoluError("the file takes bytes: pass its package's model.onnx, or its checkpoint")
    return source.under(contract)


def _as_in_its_package(source: Source, path: Path, sha256: str | None) -> Source:
    """The files of format 1 hold no contract, but the manifest beside them does."""
    with suppress(PoluError):
        if source.task is None and is_in_package(path):
            manifest = open_package(path.parent).manifest
            if path.name in manifest.files and manifest.files[path.name].sha256 == sha256:
                found = source.under(manifest.contract)
                return replace(found, transform=None, task=None, values=None)
    return source
