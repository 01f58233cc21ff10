"""Starting and resuming runs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from polu_export.data.open import locate, open_dataset
from polu_export.errors import PoluError
from polu_export.training.hardware import claim_hardware
from polu_export.training.loop import fit
from polu_export.training.recipe import RECIPES, Settings, make_settings
from polu_export.training.run import (
    BEST,
    LAST,
    SETTINGS,
    Epoch,
    create_run,
    latest_run,
    read_settings,
)

_POLU_OPTIONS = ("variant", "exponents", "exponent", "max_slope")


def plan(data: str | os.PathLike[str], recipe: str = "short", **options: Any) -> Settings:
    """Settings for `data`: its class names, and its image size if that is small and uniform."""
    if recipe not in RECIPES:
        raise PoluError(f"the recipe must be one of {', '.join(RECIPES)}, not {recipe!r}")
    if options.get("activation", "polu") != "polu" and options.keys() & _POLU_OPTIONS:
        raise PoluError("the variant, exponent and slope options apply only to --activation polu")
    dataset = open_dataset(data, "train")
    if dataset.labels is None or dataset.labels.min() == dataset.labels.max() or len(dataset) < 4:
        raise PoluError(f"{data} needs at least four labelled images, in at least two classes")
    classes = dataset.classes or tuple(map(str, range(dataset.labels.max() + 1)))
    if "size" not in options:
        sizes = {image.shape[1:] for image in dataset.read(dataset.sample(32).rows, None)}
        size = sizes.pop()
        options["size"] = size if not sizes and min(size) >= 8 and max(size) <= 96 else (32, 32)
    return make_settings(recipe, {"data": locate(data), "classes": classes, **options})


def train(
    data: str | os.PathLike[str] | None = None,
    out_dir: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    device: str = "auto",
    report: Callable[[Epoch], None] = lambda _: None,
    **options: Any,
) -> Path:
    """Train a network and give the path of its best checkpoint.

    `options` are the flags of `polu-export train`, such as `recipe="paper"` or `width=0.5`.
    """
    folder = None if out_dir is None else Path(out_dir)
    with claim_hardware(device) as hardware:
        start = None
        if hardware.rank == 0:
            start = _reopen(data, folder, options) if resume else _begin(data, folder, options)
        start = hardware.from_leader(start)
        assert start is not None
        folder, settings = start
        try:
            fit(folder, settings, hardware, report)
        except PoluError:
            if not resume and hardware.rank == 0 and not (folder / LAST).exists():
                for name in (SETTINGS, ".lock"):  # So that the mended command can use the folder.
                    (folder / name).unlink(missing_ok=True)
            raise
    return folder / BEST


def _begin(
    data: str | os.PathLike[str] | None, folder: Path | None, options: dict[str, Any]
) -> tuple[Path, Settings]:
    if data is None:
        raise PoluError("a new run needs --data")
    settings = plan(data, **options)
    return create_run(folder, settings), settings


def _reopen(
    data: str | os.PathLike[str] | None, folder: Path | None, options: dict[str, Any]
) -> tuple[Path, Settings]:
    folder = folder or latest_run()
    settings = read_settings(folder)
    saved = msgspec.structs.asdict(settings) | msgspec.structs.asdict(settings.architecture)
    if recipe := options.pop("recipe", None):
        options = {"optimizer": RECIPES[recipe]["optimizer"]} | options
    for name, value in options.items():
        if saved[name] != value:
            raise PoluError(
                f"{folder} began with {name} {saved[name]}, and cannot resume with {value}"
            )
    if data is not None:  # The data may have moved.
        settings = msgspec.structs.replace(settings, data=locate(data))
    return folder, settings
