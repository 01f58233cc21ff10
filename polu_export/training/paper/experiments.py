"""What the paper compares, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from polu_export.training.folder import Epoch

# Each column of the paper's table: its data set, and whether it is augmented.
COLUMNS = {
    "C10": ("cifar10", False),
    "C10+": ("cifar10", True),
    "C100": ("cifar100", False),
    "C100+": ("cifar100", True),
}
ABLATED_ON = "C10+"
SWEEP = (0.1, 0.3, 0.5, 0.7, 0.9)

# Each network: its title, and how it differs from the recipe.
NETWORKS: dict[str, tuple[str, dict[str, Any]]] = {
    "polu": ("PoLU", {}),
    "relu": ("ReLU", {"activation": "relu"}),
    "prelu": ("PReLU", {"activation": "prelu"}),
    "leaky-relu": ("leaky ReLU", {"activation": "leaky-relu"}),
    "elu": ("ELU", {"activation": "elu"}),
    "gelu": ("GELU", {"activation": "gelu"}),
    "unscaled": ("PoLU, without a scale", {"scale": 0}),
    "shared": ("PoLU, one exponent per layer", {"exponents": "shared"}),
    "mirrored": ("PoLU, mirrored", {"variant": "mirrored"}),
    "exact": ("PoLU, exact gradient", {"max_slope": None}),
    **{f"fixed-{a}": (f"PoLU, fixed at {a}", {"exponents": "fixed", "exponent": a}) for a in SWEEP},
}
IN_THE_PAPER = ("relu", "prelu", "polu")
ACTIVATIONS = (*IN_THE_PAPER, "leaky-relu", "elu")
SHOWN = (*ACTIVATIONS, "gelu")  # in the main table and the curves
EXPERIMENTS: dict[str, list[tuple[str, str]]] = {
    "table": [(network, column) for column in COLUMNS for network in IN_THE_PAPER],
    "activations": [(network, column) for network in ACTIVATIONS for column in COLUMNS],
    "sharing": [("polu", ABLATED_ON), ("shared", ABLATED_ON)],
    "variant": [("polu", ABLATED_ON), ("mirrored", ABLATED_ON)],
    "gradient": [("polu", ABLATED_ON), ("exact", ABLATED_ON)],
    "sweep": [("polu", ABLATED_ON), *((f"fixed-{a}", ABLATED_ON) for a in SWEEP)],
}
# Not the paper's: for our own recipes, and run only when it is named.
RIVALS = [(network, ABLATED_ON) for network in (*IN_THE_PAPER, "gelu", "unscaled")]
# Top-1 error in percent. PReLU's follow from the margins that the paper states.
PAPER = {
    "polu": (8.79, 7.84, 31.73, 30.64),
    "relu": (10.10, 8.83, 33.02, 32.51),
    "prelu": (9.31, 7.97, 32.64, 31.41),
}


@dataclass(frozen=True)
class Trial:
    network: str
    column: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.column.lower().replace('+', '-augmented')}_{self.network}_seed{self.seed}"


def list_trials(experiments: Sequence[str], columns: Sequence[str], seeds: int) -> list[Trial]:
    """By default, all of them. Those that test the paper soonest come first."""
    known = EXPERIMENTS | {"rivals": RIVALS}
    cells = dict.fromkeys(cell for name in experiments or EXPERIMENTS for cell in known[name])
    trials = [
        Trial(*cell, seed)
        for seed in range(seeds)
        for cell in cells
        if cell[1] in (columns or COLUMNS)
    ]
    return sorted(trials, key=_urgency)


def _urgency(trial: Trial) -> tuple[int, ...]:
    """On CIFAR-10: the paper's table, other activations, more seeds, and then the ablations."""
    stage = 0 if trial.network in IN_THE_PAPER else 1 if trial.network in ACTIVATIONS else 3
    on_cifar100, augmented = COLUMNS[trial.column][0] == "cifar100", COLUMNS[trial.column][1]
    return on_cifar100, max(stage, 2) if trial.seed else stage, trial.seed, stage, not augmented


class Outcome(msgspec.Struct, frozen=True):
    network: str
    column: str
    seed: int
    test_error: float | None  # of the epoch that did best on validation; None if it diverged
    history: list[Epoch]
    exponents: list[float]  # the mean of each layer
