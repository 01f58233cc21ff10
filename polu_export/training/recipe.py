"""Recipes and the settings of a run, as plain data."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from polu_export.errors import explained
from polu_export.models.architecture import Architecture


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Everything that decides the weights at the end of a run."""

    data: str
    architecture: Architecture
    epochs: Annotated[int, Meta(ge=1, le=100_000)]
    optimizer: Literal["sgd", "muon"]
    schedule: Literal["step", "linear"]
    learning_rate: Annotated[float, Meta(gt=0)]
    weight_decay: Annotated[float, Meta(ge=0)]
    label_smoothing: float
    shift: int  # the largest random translation, in pixels of a 32x32 image
    augment: bool = True
    batch_size: Annotated[int, Meta(ge=2)] = 128
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    limit: Annotated[int, Meta(ge=4)] | None = None
    compile: bool | None = None  # None: when the run is long enough to repay it

    def rate(self, progress: float) -> float:
        """The share of the learning rate in use, `progress` of the way through the run."""
        if self.schedule == "step":
            return 1.0 if progress < 0.8 else 0.1
        return min(0.1 + progress / 0.05, (1 - progress) / 0.8, 1.0)


RECIPES: dict[str, dict[str, Any]] = {
    "short": {
        "epochs": 5,
        "optimizer": "muon",
        "schedule": "linear",
        "learning_rate": 0.04,
        "weight_decay": 0.03,
        "label_smoothing": 0.1,
        "shift": 2,
        "batch_norm": True,
        "dropout": 0.0,
        "preprocessing": "standardize",
    },
    "paper": {
        "epochs": 100,
        "optimizer": "sgd",
        "schedule": "step",
        "learning_rate": 0.04,
        "weight_decay": 5e-4,
        "label_smoothing": 0.0,
        "shift": 4,
        "batch_norm": False,
        "dropout": 0.5,
        "preprocessing": "zca",
    },
}


def make_settings(recipe: str, options: dict[str, Any]) -> Settings:
    """A recipe with `options` laid over it: fields of `Settings` and `Architecture` alike."""
    fields = RECIPES[recipe] | options
    network = {name: fields.pop(name) for name in Architecture.__struct_fields__ if name in fields}
    with explained("invalid training settings"):
        return msgspec.convert(fields | {"architecture": network}, Settings)
