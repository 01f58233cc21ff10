"""What a new run takes from its pictures before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from polu_export.models.nin import NIN
from polu_export.training.branches import open_branches
from polu_export.training.head import fit_head
from polu_export.training.images import Images
from polu_export.training.objective import Objective
from polu_ops.module import PoLU

_HEAD_IMAGES, _BATCH = 2048, 16


@dataclass(frozen=True)
class Prepared:
    network: nn.Module
    old_head: Tensor | None = None  # the last layer's old rows, if its new ones are not yet fitted
    converted: Sequence[PoLU] = ()  # the layers that have just been made to start as ReLU


def initialize(prepared: Prepared, objective: Objective, train: Images) -> None:
    network, old_head, start = prepared.network, prepared.old_head, objective.settings.start
    if isinstance(network, NIN) and not (start and start.init):
        network.preprocess.fit(train)
    rows = torch.randperm(len(train))[:_HEAD_IMAGES]
    if prepared.converted:
        pixels, _ = next(train.batches(rows, _BATCH))
        open_branches(network, prepared.converted, objective.floats(pixels), old_head is not None)
    if old_head is not None:
        batches = ((objective.floats(x), y) for x, y in train.batches(rows, _BATCH))
        fit_head(network, old_head, batches, objective.autocast)
