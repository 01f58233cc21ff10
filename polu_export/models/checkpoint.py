"""Our checkpoint format: plain data that loads with `weights_only=True`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from polu_export.errors import PoluError, explained
from polu_export.models.architecture import Architecture
from polu_export.models.nin import NIN
from polu_export.util.files import atomic_write

FORMAT = "polu-export checkpoint"
VERSION = 1


def save(model: NIN, path: str | os.PathLike[str], **extra: object) -> None:
    """Write `model` atomically. `extra` is stored beside it."""
    content = {
        "format": FORMAT,
        "version": VERSION,
        "architecture": msgspec.to_builtins(model.architecture),
        "state_dict": {name: t.cpu().contiguous() for name, t in model.state_dict().items()},
        **extra,
    }
    with atomic_write(Path(path)) as file:
        torch.save(content, file)


def is_checkpoint(content: Mapping[str, Any]) -> bool:
    return isinstance(content.get("format"), str) and content["format"] == FORMAT


def architecture_of(content: Mapping[str, Any]) -> Architecture:
    version = content.get("version")
    if version != VERSION:
        raise PoluError(
            f"the checkpoint has format version {version}, and this release reads up to "
            f"{VERSION}: upgrade polu-export"
        )
    with explained("the checkpoint's architecture is invalid"):
        return msgspec.convert(content.get("architecture"), Architecture)


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load strictly, and refuse values that no working model has."""
    require_finite(weights)
    with explained("the weights do not fit the network"):
        model.load_state_dict(weights, strict=True)


def require_finite(weights: Mapping[str, object]) -> None:
    for name, tensor in weights.items():
        if isinstance(tensor, Tensor) and not tensor.isfinite().all():
            raise PoluError(f"{name} holds non-finite values (NaN or infinity)")
