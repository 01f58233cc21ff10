"""The options of `train` and `compare`. What is left out comes from the recipe."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from polu_export.errors import PoluError
from polu_export.frontend.hints import Hints
from polu_export.models import Activation, Exponents, Preprocessing
from polu_export.training.recipes import RECIPES
from polu_export.util.options import flag, given, refuse_rest, switch, take

EXPERIMENTS = ("table", "activations", "sharing", "variant", "gradient", "sweep", "rivals")
UNUSED_HINTS = ("classes", "multi_label", "regression")  # The data names the classes.


@dataclass(frozen=True)
class RunSize:
    recipe: str | None = flag(
        "[default: short, finetune with --init, paper in compare]", choices=tuple(RECIPES)
    )
    epochs: int | None = flag("[default: the recipe's]", int, least=1)
    width: float | None = flag("Multiplies every NIN layer's channels.  [default: 1]", float)
    dropout: float | None = flag("After a NIN's pools.  [default: the recipe's]", float)
    limit: int | None = flag("Use only this many training images.", int, least=1)
    compile: bool | None = flag("[default: where it saves time]", bool)


@dataclass(frozen=True)
class TrainOptions:
    init: str | os.PathLike[str] | None = flag(
        "Start from a checkpoint, from weights with --model, or from hf:NAME.", metavar="SOURCE"
    )
    activation: str | None = flag(
        "[default: polu for a new NIN, else the network's own]", choices=get_args(Activation)
    )
    exponents: str | None = flag("[default: channel]", choices=get_args(Exponents))
    exponent: float | None = flag("The starting or fixed exponent.  [default: 0.5]", float)
    scale: float | None = flag("The starting s of PoLU(s x) / s, or 0 for none.", float, least=0)
    max_slope: float | None = flag("Cap on PoLU's d/dx.  [default: the recipe's]", float)
    exact_gradient: bool = switch("No cap, as in the paper.")
    augment: bool | None = flag("Random shifts, and flips with --flip.  [default: on]", bool)
    flip: bool | None = flag("A mirror image has the same class.  [default: for CIFAR]", bool)
    preprocessing: str | None = flag("[default: the recipe's]", choices=get_args(Preprocessing))
    size: tuple[int, ...] | None = flag("Train at this size.", int, metavar="H[,W]", listed=True)
    batch_size: int | None = flag("Over all processes.  [default: the recipe's]", int, least=1)
    learning_rate: float | None = flag("[default: the recipe's]", float)
    seed: int | None = flag("[default: 0]", int)


@dataclass(frozen=True)
class DeviceOptions:
    device: str = flag("Where to compute.", default="auto", choices=("auto", "cpu", "cuda"))


@dataclass(frozen=True)
class CompareOptions:
    cifar10: str = flag(
        "A copy of CIFAR-10, in place of the download.", default="cifar10", metavar="PATH"
    )
    cifar100: str = flag("Likewise for CIFAR-100.", default="cifar100", metavar="PATH")
    experiments: tuple[str, ...] = flag(
        "Run only these.", default=(), choices=EXPERIMENTS, repeated="experiment"
    )
    columns: tuple[str, ...] = flag(
        "Run only on these.",
        default=(),
        choices=("C10", "C10+", "C100", "C100+"),
        repeated="column",
    )
    seeds: int = flag("Runs of each network.", int, 3, least=1)
    jobs: int = flag("Runs at a time.", int, 1, least=1)
    minutes: float | None = flag("Save and stop after this long.", float, least=0)


@dataclass(frozen=True)
class Request:
    """What the user asks of a run."""

    size: RunSize = field(default_factory=RunSize)
    options: TrainOptions = field(default_factory=TrainOptions)
    hints: Hints = field(default_factory=Hints)
    others: Mapping[str, Any] = field(default_factory=dict)  # fields of a recipe that have no flag

    @classmethod
    def of(cls, **keywords: Any) -> "Request":
        refuse_rest({name: keywords[name] for name in UNUSED_HINTS if name in keywords})
        if keywords.get("max_slope", 1) is None:
            keywords["exact_gradient"] = True
        known = take(RunSize, keywords), take(TrainOptions, keywords), take(Hints, keywords)
        return cls(*known, {name: value for name, value in keywords.items() if value is not None})

    @property
    def changes(self) -> dict[str, Any]:
        """All but the hints, as fields of `Settings` and of `Architecture`."""
        options, fields = self.options, given(self.size) | given(self.options)
        if fields.pop("exact_gradient", False):
            if options.max_slope is not None:
                raise PoluError("choose one of --max-slope and --exact-gradient")
            fields["max_slope"] = None
        if options.scale == 0:
            fields["scale"] = None
        if options.size and len(options.size) == 1:
            fields["size"] *= 2
        return fields | dict(self.others)
