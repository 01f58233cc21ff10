"""Our checkpoint format: plain data that loads with `weights_only=True`.

A NIN is stored as its architecture and weights. Any other network is stored as an exported
program with its contract, so that it opens without the code that defined it.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from polu_export.errors import PoluError, explained
from polu_export.models.architecture import Architecture, read_architecture
from polu_export.models.nin import NIN
from polu_export.util.files import atomic_write

FORMAT = "polu-export checkpoint"
VERSION = 3


def save(model: NIN, path: str | os.PathLike[str], **extra: object) -> None:
    """Write `model` atomically. `extra` is stored beside it."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, NIN):
        raise PoluError(
            f"save takes a NIN, not a {type(model).__name__}: export it, or use torch.save"
        )
    weights = weights_of(model)
    _require_rebuildable(model, weights)
    write(path, architecture=msgspec.to_builtins(model.architecture), state_dict=weights, **extra)


def write(path: str | os.PathLike[str], **content: object) -> None:
    with atomic_write(Path(path)) as file:
        torch.save({"format": FORMAT, "version": VERSION, **content}, file)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}


def _require_rebuildable(model: NIN, weights: Mapping[str, Tensor]) -> None:
    """`load` builds the network from its architecture, so the two must not have drifted apart."""
    require_finite(weights)
    with explained("cannot save the network"), torch.random.fork_rng([]):
        rebuilt = NIN(msgspec.convert(msgspec.to_builtins(model.architecture), Architecture))
        described, found = (
            {name: _settings(module) for name, module in network.named_modules() if name}
            for network in (rebuilt, model)
        )
        for name in [*described, *found]:
            if described.get(name) != found.get(name):
                raise ValueError(
                    f"{name} is {found.get(name)}, where its architecture and classes give "
                    f"{described.get(name)}; build a NIN from an Architecture that describes it"
                )
        rebuilt.load_state_dict(weights)


def _settings(module: nn.Module) -> str:
    """Dropout may be changed freely: it plays no part in an answer."""
    return (
        f"{type(module).__name__}({'' if isinstance(module, nn.Dropout) else module.extra_repr()})"
    )


def is_checkpoint(content: Any) -> bool:
    if not isinstance(content, Mapping) or str(content.get("format")) != FORMAT:
        return False
    if (version := content.get("version")) not in range(1, VERSION + 1):
        raise PoluError(
            f"the checkpoint has format version {version}, and this release reads up to "
            f"{VERSION}: upgrade polu-export"
        )
    return True


def architecture_of(content: Mapping[str, Any]) -> Architecture:
    if "architecture" not in content:
        raise PoluError("the file holds only the state of a run: pass the run's model.pt")
    with explained("the checkpoint's architecture is invalid"):
        return read_architecture(content["architecture"])


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load strictly, and refuse values that no working model has."""
    require_finite(weights)
    with explained("the weights do not fit the network"):
        model.load_state_dict(weights, strict=True)


def require_finite(weights: Mapping[str, object]) -> None:
    for name, tensor in weights.items():
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()):
            continue
        if not all(end.isfinite() for end in tensor.aminmax()):
            raise PoluError(f"{name} holds non-finite values (NaN or infinity)")
