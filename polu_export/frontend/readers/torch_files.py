"""torch's own files, and live modules."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from polu_export.data.class_names import Classes
from polu_export.errors import PoluError, explained
from polu_export.formats.pickles import load_pickle
from polu_export.formats.pt2 import load_pt2
from polu_export.formats.torchscript import load_torchscript
from polu_export.formats.zips import Notes
from polu_export.frontend.facts import Facts
from polu_export.frontend.hints import Hints
from polu_export.frontend.networks.of_torch import TorchNetwork
from polu_export.frontend.readers import factory, weights
from polu_export.frontend.source import Source, limit_weights
from polu_export.models import checkpoint
from polu_export.models.architecture import Architecture
from polu_export.models.copying import copy_module
from polu_export.models.modes import set_mode
from polu_export.models.nin import NIN, decode_architecture
from polu_export.package.contract import CONTRACT_KEY, Contract


def read_script(path: str, hints: Hints) -> Source:
    module, notes = load_torchscript(Path(path).read_bytes(), Path(path).name)
    return _noted(from_module(module.float()), notes)


def read_program(path: str, hints: Hints) -> Source:
    return _from_program(Path(path).read_bytes(), Path(path).name)


def read_safetensors(path: str, hints: Hints) -> Source:
    with explained(f"{path} is cut off or damaged"):
        content = load_file(path)
    return _from_weights(content, hints)


def read_pickle(path: str, hints: Hints) -> Source:
    content = load_pickle(Path(path))
    if checkpoint.is_checkpoint(content) and "program" in content:
        return _from_program(content["program"].numpy().tobytes(), Path(path).name)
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


def copy_of(module: nn.Module) -> nn.Module:
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    limit_weights(tensor.shape for tensor in module.parameters())
    return set_mode(copy_module(module).cpu().float(), training=False)


def from_module(module: nn.Module, batch: int | None = None) -> Source:
    state = module.state_dict()
    limit_weights(tensor.shape for tensor in state.values() if isinstance(tensor, Tensor))
    checkpoint.require_finite(state)
    if not isinstance(module, NIN):
        return Source(TorchNetwork(module, batch=batch))
    own = module.architecture
    facts = Facts((3, *own.size), True, transform=own.transform, classes=Classes(own.classes))
    return Source(TorchNetwork(module, any_size=not own.whitens, standardizes=True), facts)


def _from_program(content: bytes, name: str) -> Source:
    program, notes = load_pt2(content, name)
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(inputs) != 1 or getattr(inputs[0], "dtype", None) != torch.float32:
        raise PoluError("the program must take one float32 tensor")
    batch, *shape = (size if isinstance(size, int) else 0 for size in inputs[0].shape)
    source = from_module(program.module(check_guards=False), batch or None)
    return _noted(source.knowing(shape=tuple(shape) if all(shape) else None), notes)


def _noted(source: Source, notes: Notes) -> Source:
    if CONTRACT_KEY not in notes:
        return source
    with explained("the file's contract is damaged"):
        contract = Contract.from_json(notes[CONTRACT_KEY])
    if contract.dtype != "float32":
        raise PoluError("the file takes bytes: pass its package's model.onnx, or its checkpoint")
    return source.under(contract)
