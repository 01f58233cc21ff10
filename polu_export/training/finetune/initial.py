"""Fitting a pretrained network to the pictures before the first step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from polu_export.training.finetune.branches import bearable_drift, open_branches
from polu_export.training.finetune.head import fit_head, temper_head
from polu_export.training.images import Images
from polu_export.training.objective import Objective
from polu_ops.module import PoLU

_HEAD_IMAGES, _TEMPER_IMAGES, _BATCH = 2048, 64, 16


@dataclass(frozen=True)
class Transferred:
    network: nn.Module
    old_head: Tensor | None = None  # the rows of the source's last layer
    named: bool = False  # whether the last layer holds those of them that have the classes' names
    converted: Sequence[PoLU] = ()  # the layers that have just been made to start as ReLU


def warm_start(prepared: Transferred, objective: Objective, train: Images, batch: int) -> None:
    network, settings = prepared.network, objective.settings
    drawn = train.rows(settings.balance)  # A rare class is then among the first.
    rows = torch.tensor(list(dict.fromkeys(drawn[torch.randperm(len(drawn))].tolist())))

    def batches(count: int) -> Iterator[tuple[Tensor, Tensor]]:
        return ((objective.floats(x), y) for x, y in train.batches(rows[:count], _BATCH))

    if prepared.converted:
        drift = bearable_drift(settings.learning_rate, settings.epochs * (len(train) // batch))
        open_branches(network, prepared.converted, next(batches(_BATCH))[0], drift)
    assert prepared.old_head is not None
    pictures = batches(_HEAD_IMAGES)
    if not fit_head(network, prepared.old_head, prepared.named, pictures, objective.autocast):
        temper_head(objective, [x for x, _ in batches(_TEMPER_IMAGES)])
