"""The comparison's plots."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from polu_export.training.paper.experiments import COLUMNS, NETWORKS, SHOWN, Outcome
from polu_export.util.files import atomic_write
from polu_ops.reference import polu


def draw_plots(folder: Path, outcomes: list[Outcome]) -> list[tuple[str, str]]:
    """Gives each plot's file name and title."""
    finished = [outcome for outcome in outcomes if outcome.history]
    plots = [
        ("shapes.png", "Activation shapes", _shapes()),
        ("curves.png", "Validation error by epoch", _curves(finished)),
        ("exponents.png", "Learned exponents by layer", _exponents(finished)),
    ]
    for name, title, figure in plots:
        figure.suptitle(title)
        for axes in figure.axes:
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend(fontsize="small")
        with atomic_write(folder / name) as file:
            figure.savefig(file, format="png", dpi=90)
    return [(name, title) for name, title, _ in plots]


def _shapes() -> Figure:
    figure = Figure((6, 4), layout="constrained")
    axes, x = figure.subplots(), np.linspace(-3, 2, 1001)
    for exponent in (0.25, 0.5):
        axes.plot(x, polu(x, exponent, "signed"), label=f"PoLU, a = {exponent}")
    axes.plot(x, polu(x, 0.5, "mirrored"), label="PoLU, mirrored, a = 0.5")
    axes.plot(x, np.maximum(x, 0), "--", label="ReLU")
    axes.plot(x, np.maximum(x, x / 4), "--", label="PReLU, slope 0.25")
    axes.plot(x, np.where(x < 0, np.expm1(x), x), "--", label="ELU")
    return figure


def _curves(outcomes: list[Outcome]) -> Figure:
    columns = [column for column in COLUMNS if any(o.column == column for o in outcomes)]
    figure = Figure((9, 6), layout="constrained")
    for place, column in enumerate(columns, start=1):
        axes = figure.add_subplot((len(columns) + 1) // 2, min(2, len(columns)), place)
        axes.set(title=column, xlabel="epoch", ylabel="error, %")
        lowest = 100.0
        for i, network in enumerate(SHOWN):
            runs = [o.history for o in outcomes if (o.network, o.column) == (network, column)]
            if runs:
                errors = np.mean([[row.validation_error for row in run] for run in runs], axis=0)
                axes.plot(range(1, len(errors) + 1), errors, f"C{i}", label=NETWORKS[network][0])
                lowest = min(lowest, errors.min())
        if axes.lines:  # The first epochs would flatten the rest.
            axes.set_ylim(lowest - 2, min(100, lowest + 25))
    return figure


def _exponents(outcomes: list[Outcome]) -> Figure:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="layer", ylabel="mean exponent")
    axes.axhline(0.5, color="grey", linestyle="--", label="at the start")
    for network in ("polu", "shared", "mirrored"):
        for column in COLUMNS:
            runs = [o.exponents for o in outcomes if (o.network, o.column) == (network, column)]
            if runs:
                label = f"{NETWORKS[network][0]}, {column}"
                axes.plot(range(1, len(runs[0]) + 1), np.mean(runs, axis=0), "o-", label=label)
    return figure
