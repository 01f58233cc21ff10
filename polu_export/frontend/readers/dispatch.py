"""From a file, a published name or a live module to its reader."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as replace_fields
from torch import nn

from polu_export.errors import PoluError
from polu_export.frontend.hints import Hints
from polu_export.frontend.networks.of_torch import TorchNetwork
from polu_export.frontend.readers import hub, onnx_file, torch_files
from polu_export.frontend.readers.kinds import Kind, identify
from polu_export.frontend.source import Model, Source
from polu_export.package.read import is_in_package, open_package
from polu_export.util.files import checksum
from polu_ops import Variant

_READERS: dict[Kind, Callable[[str, Hints], Source]] = {
    "hub": hub.read,
    "onnx": onnx_file.read,
    "torchscript": torch_files.read_script,
    "pt2": torch_files.read_program,
    "safetensors": torch_files.read_safetensors,
    "pickle": torch_files.read_pickle,
}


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
    if not isinstance(network, TorchNetwork):
        raise PoluError(f"{path} is an ONNX file: run it with onnxruntime or Predictor")
    return network.module


def read_source(model: Model, hints: Hints) -> Source:
    """The caller's own modules stay on their device, in their mode, with their weights."""
    if isinstance(model, nn.Module):
        return torch_files.from_module(torch_files.copy_of(model))
    if isinstance(hints.model, nn.Module):
        hints = replace(hints, model=torch_files.copy_of(hints.model))
    source, path = _read_path(model, hints), Path(model)
    if not path.is_file():
        return source
    source = replace(source, origin=replace_fields(source.origin, sha256=checksum(path)))
    with suppress(PoluError):  # A file that holds no contract may have a manifest that does.
        if source.facts.task is None and is_in_package(path):
            manifest = open_package(path.parent).manifest
            if (file := manifest.files.get(path.name)) and file.sha256 == source.origin.sha256:
                source = source.under(manifest.contract)
                return source.knowing(transform=None, task=None, values=None)
    return source


def _read_path(path: str | os.PathLike[str], hints: Hints) -> Source:
    kind = identify(path)
    if kind not in ("safetensors", "pickle") and (hints.model is not None or hints.weights):
        raise PoluError(f"{path} holds its own network: drop --model and --weights")
    return _READERS[kind](str(path), hints)
