"""A run's plot."""

from pathlib import Path

from matplotlib.figure import Figure

from polu_export.training.folder import Epoch
from polu_export.util.files import atomic_write


def draw_curves(path: Path, history: list[Epoch]) -> None:
    figure, epochs = Figure((8, 3.2), layout="constrained"), [row.epoch for row in history]
    loss, errors = figure.subplots(1, 2)
    loss.plot(epochs, [row.train_loss for row in history], ".-")
    errors.plot(epochs, [row.train_error for row in history], ".-", label="training")
    errors.plot(epochs, [row.validation_error for row in history], ".-", label="validation")
    errors.legend()
    for axes, label in ((loss, "training loss"), (errors, "error, %")):
        axes.set(xlabel="epoch", ylabel=label)
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=90)
