"""The comparison as Markdown tables beside the paper's figures."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from polu_export.training.paper.experiments import (
    ABLATED_ON,
    COLUMNS,
    NETWORKS,
    PAPER,
    SHOWN,
    Outcome,
)
from polu_export.training.paper.plots import draw_plots
from polu_export.util.files import write_text
from polu_export.util.markdown import table


def write_report(folder: Path, outcomes: list[Outcome], options: dict[str, Any]) -> Path:
    def runs(network: str, column: str = ABLATED_ON) -> list[Outcome]:
        return [o for o in outcomes if (o.network, o.column) == (network, column)]

    tried = {outcome.network for outcome in outcomes}
    columns = [column for column in COLUMNS if any(o.column == column for o in outcomes)]
    main = []
    for network in (network for network in SHOWN if network in tried):
        title = NETWORKS[network][0]
        main.append([title, *(_summary(runs(network, column)) for column in columns)])
        if network in PAPER:
            printed = dict(zip(COLUMNS, PAPER[network], strict=True))
            main.append([f"*{title}, in the paper*", *(f"*{printed[c]:.2f}*" for c in columns)])
    ablations = [
        [title, _summary(runs(network)), _exponents(runs(network))]
        for network, (title, changes) in NETWORKS.items()
        if "activation" not in changes and runs(network)
    ]
    sections = [
        "# Comparison",
        "Top-1 test error in percent at the epoch that did best on validation. With several seeds: "
        "mean ± standard deviation (runs). `+` is with augmentation. Settings: "
        + ", ".join(f"{name} {value}" for name, value in options.items())
        + ".",
        table(["activation", *columns], main),
        table(["network", ABLATED_ON, "layers' mean exponents"], ablations),
        *(f"![{title}]({name})" for name, title in draw_plots(folder, outcomes)),
    ]
    write_text(folder / "README.md", "\n\n".join(sections) + "\n")
    return folder / "README.md"


def _summary(outcomes: Iterable[Outcome]) -> str:
    runs = [outcome.test_error for outcome in outcomes]
    errors = [error for error in runs if error is not None]
    parts = []
    if errors:
        spread = f" ± {statistics.stdev(errors):.2f} ({len(errors)})" if errors[1:] else ""
        parts.append(f"{statistics.mean(errors):.2f}{spread}")
    if len(errors) < len(runs):
        parts.append(f"{len(runs) - len(errors)} of {len(runs)} diverged")
    return ", ".join(parts) or "not run"


def _exponents(outcomes: Iterable[Outcome]) -> str:
    means = sorted(mean for outcome in outcomes for mean in outcome.exponents)
    return " to ".join(dict.fromkeys(f"{mean:.3f}" for mean in means[:1] + means[-1:]))
