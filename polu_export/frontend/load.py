"""From a file or a live module, and the user's hints, to a `Source`."""

import copy
import math
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from polu_export.errors import PoluError, explained
from polu_export.formats.pickles import load_pickle
from polu_export.formats.pt2 import load_pt2
from polu_export.formats.torchscript import load_torchscript
from polu_export.frontend import factory, onnx_file, weights
from polu_export.frontend.kinds import identify
from polu_export.frontend.naming import WRAPPED
from polu_export.frontend.source import MAX_INPUT_VALUES, Hints, Source, limit_weights
from polu_export.models import checkpoint
from polu_export.models.architecture import Architecture
from polu_export.models.nin import NIN, decode_architecture
from polu_export.models.preprocessing import Standardize
from polu_export.util.quiet import quiet
from polu_ops import Variant

Model = str | os.PathLike[str] | nn.Module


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
    given = model if isinstance(model, nn.Module) else None
    hints = Hints(model if isinstance(model, str) else None, weights=weights, variant=variant)
    network = read_file(Path(path), hints, given).network
    if not isinstance(network, nn.Module):
        raise PoluError(f"{path} is an ONNX file: run it with onnxruntime or Predictor")
    return network


def open_source(model: Model, hints: Hints) -> Source:
    source = _copy_of(model) if isinstance(model, nn.Module) else read_file(Path(model), hints)
    source = _with_shape(source, hints.input_shape)
    if hints.mean is not None or hints.std is not None:
        source = _with_standardization(source, hints)
    return source if hints.classes is None else replace(source, classes=tuple(hints.classes))


def read_file(path: Path, hints: Hints, network: nn.Module | None = None) -> Source:
    """What the file itself says. The shape may be left open."""
    kind = identify(path)
    if kind in ("onnx", "torchscript", "pt2") and (hints.model or hints.weights or network):
        raise PoluError(f"{path} holds its own network: drop --model and --weights")
    with quiet():
        match kind:
            case "onnx":
                return onnx_file.read_onnx(path)
            case "torchscript":
                return _from_module(load_torchscript(path).float())
            case "pt2":
                return _from_program(load_pt2(path))
            case "safetensors":
                with explained(f"{path} is cut off or damaged"):
                    content = load_file(path)
            case "pickle":
                content = load_pickle(path)
    return _from_weights(content, hints, network)


def _from_weights(content: Any, hints: Hints, network: nn.Module | None) -> Source:
    tensors = weights.collect(content)
    if network is None:
        network = (
            factory.build(hints.model) if hints.model else NIN(_architecture(content, tensors))
        )
    network = network.cpu().float().eval()
    checkpoint.load_weights(network, weights.choose(tensors, network, hints.weights, hints.variant))
    return _from_module(network)


def _architecture(content: Any, tensors: weights.Tensors) -> Architecture:
    if isinstance(content, Mapping) and checkpoint.is_checkpoint(content):
        return checkpoint.architecture_of(content)
    for name, (_, tensor) in tensors.items():
        if name.endswith("_extra_state") and tensor.dim() == 1 and len(tensor) < 2**24:
            with explained("the file does not describe a network that we know (pass --model)"):
                return decode_architecture(tensor)
    raise PoluError(
        "the file holds weights but not their architecture: pass --model package.module:factory"
    )


def _copy_of(module: nn.Module) -> Source:
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    limit_weights(tensor.shape for tensor in module.parameters())
    # The caller's own stays on its device, in its mode.
    with quiet(), torch.no_grad(), explained("cannot copy the network"):
        return _from_module(copy.deepcopy(module).cpu().float().eval())


def _from_module(module: nn.Module) -> Source:
    state = module.state_dict()
    limit_weights(tensor.shape for tensor in state.values() if isinstance(tensor, Tensor))
    checkpoint.require_finite(state)
    if not isinstance(module, NIN):
        return Source(module)
    described = module.architecture
    return Source(module, (3, *described.size), None, described.classes, True, described)


def _from_program(program: torch.export.ExportedProgram) -> Source:
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(inputs) != 1 or getattr(inputs[0], "dtype", None) != torch.float32:
        raise PoluError("the program must take one float32 tensor")
    batch, *shape = (size if isinstance(size, int) else 0 for size in inputs[0].shape)
    source = _from_module(program.module(check_guards=False))
    return replace(source, shape=tuple(shape) if all(shape) else None, batch=batch or None)


def _with_shape(source: Source, asked: Sequence[int] | None) -> Source:
    shape = source.shape if asked is None else tuple(asked)
    if not shape:
        raise PoluError("the file does not give its input's shape: pass --input-shape, as 3,32,32")
    if min(shape) < 1 or math.prod(shape) > MAX_INPUT_VALUES:
        raise PoluError(f"the input shape {list(shape)} must hold 1 to {MAX_INPUT_VALUES} values")
    any_size = source.architecture and source.architecture.preprocessing != "zca"
    if source.shape not in (None, shape) and not any_size:
        raise PoluError(f"the network takes {list(source.shape or ())}, not {list(shape)}")
    if isinstance(source.network, onnx.ModelProto):
        onnx_file.fix_shape(source.network, shape, source.batch)
    return replace(source, shape=shape)


def _with_standardization(source: Source, hints: Hints) -> Source:
    assert source.shape
    if source.unit_range:
        raise PoluError("the network holds its own preprocessing: drop --mean and --std")
    mean, std = (
        [d] if v is None else list(map(float, v)) for v, d in ((hints.mean, 0.0), (hints.std, 1.0))
    )
    if {len(mean), len(std)} - {1, source.shape[0]}:
        raise PoluError(f"--mean and --std take one value or {source.shape[0]}, one per channel")
    if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        raise PoluError("--mean must be finite and --std above 0")
    if len(source.shape) == 3 and max(mean) > 1:
        raise PoluError("--mean and --std are for pixels in 0 to 1: divide them by 255")
    rank = len(source.shape) + 1
    if isinstance(source.network, onnx.ModelProto):
        onnx_file.standardize(source.network, mean, std, rank)
        return replace(source, unit_range=True)
    steps = OrderedDict({"preprocess": Standardize(mean, std, rank), WRAPPED: source.network})
    return replace(source, network=nn.Sequential(steps), unit_range=True)
