"""Copying a network."""

import copy

import torch
from torch import Tensor, nn

from polu_export.errors import explained


def copy_module(module: nn.Module) -> nn.Module:
    """Unlike `copy.deepcopy`, this takes the computed weight that weight norm and its like keep."""
    held = (value for part in module.modules() for value in vars(part).values())
    copies = {id(v): v.detach().clone() for v in held if isinstance(v, Tensor) and not v.is_leaf}
    with torch.no_grad(), explained("cannot copy the network"):
        return copy.deepcopy(module, copies)
