"""Everything that decides the weights at the end of a run."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from polu_export.data.options import DataOptions
from polu_export.models.architecture import Architecture
from polu_export.package.contract import Contract

_WARM_UP = (0.05, 0.25, 0.5)  # one epoch each


class NewNin(msgspec.Struct, frozen=True, tag=True):
    architecture: Architecture

    @property
    def contract(self) -> Contract:
        own = self.architecture
        return Contract(
            shape=(3, *own.size),
            unit_range=True,
            transform=own.transform,
            output_shape=(len(own.classes),),
            classes=own.classes,
        )


class Transfer(msgspec.Struct, frozen=True, tag=True):
    """Any other network, and how to build it again."""

    init: str | None  # None for new weights
    hints: dict[str, Any]  # as they were given
    to_polu: dict[str, Any] | None  # the options of `convert`, if its activations are replaced
    contract: Contract  # of the result
    architecture: Architecture | None  # set if the result is a NIN


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    data: str
    reading: DataOptions = DataOptions()
    recipe: str
    start: NewNin | Transfer
    epochs: Annotated[int, Meta(ge=1, le=100_000)]
    optimizer: Literal["sgd", "muon", "adam"]
    schedule: Literal["step", "stages", "linear"]
    learning_rate: Annotated[float, Meta(gt=0)]
    weight_decay: Annotated[float, Meta(ge=0)]
    bias_rate: float = 1.0  # SGD's rate for biases, as a factor
    head_rate: float = 1.0  # likewise for a NIN's last layer
    # If set, a new NIN starts with He's weights throughout, and its last layer with this share.
    head_gain: float | None = None
    label_smoothing: float
    shift: int  # the largest random translation, in pixels of a 32x32 image
    trim: int = 0  # how much smaller a NIN's crops are early in the run, likewise
    freeze_norms: bool = False  # whether batch norm keeps the statistics that it came with
    leeway: float = 0.0  # the standard errors by which a later epoch may trail and still be kept
    calibrate: bool = False  # whether the result's probabilities are fitted on validation
    augment: bool = True
    flip: bool = True  # whether augmentation mirrors pictures
    # The data's own validation split, a share of each class, or a draw from all pictures.
    validation: Literal["own", "by class", "drawn"] = "by class"
    balance: bool = True  # whether the pictures of rare classes are repeated
    batch_size: Annotated[int, Meta(ge=2)] = 128
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    limit: Annotated[int, Meta(ge=4)] | None = None
    compile: bool | None = None  # None: when the run is long enough to repay it

    @property
    def contract(self) -> Contract:
        return self.start.contract

    @property
    def architecture(self) -> Architecture | None:
        return self.start.architecture

    @property
    def init(self) -> str | None:
        return self.start.init if isinstance(self.start, Transfer) else None

    def rate(self, progress: float) -> float:
        """The share of the learning rate in use, `progress` of the way through the run."""
        if self.schedule == "step":
            return 1.0 if progress < 0.8 else 0.1
        if self.schedule == "stages":
            warm = (*_WARM_UP, 1.0)[min(int(progress * self.epochs), len(_WARM_UP))]
            return min(warm, 1.0 if progress < 83 / 103 else 0.1 if progress < 93 / 103 else 0.01)
        return min(0.1 + progress / 0.05, (1 - progress) / 0.8, 1.0)

    def keeps(self, errors: Sequence[float], images: int) -> bool:
        """Whether the latest epoch becomes the result. `errors` are in percent of `images`.

        Among few images an early epoch often leads by chance, and the later one is then better.
        """
        lowest = min(errors)
        return errors[-1] <= lowest + self.leeway * math.sqrt(lowest * (100 - lowest) / images)

    def trims(self, progress: float) -> bool:
        """Whether to train on small crops, which cost less and regularise as a shift does."""
        return bool(self.trim and self.augment and self.architecture) and progress < 0.7
