"""Starting and resuming runs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from polu_export.data.dataset import Dataset
from polu_export.data.open import Data, locate, open_dataset
from polu_export.errors import PoluError
from polu_export.training.fit import fit
from polu_export.training.hardware import claim_hardware
from polu_export.training.options import UNUSED_HINTS, DeviceOptions, RunSize, TrainOptions
from polu_export.training.plan import plan
from polu_export.training.run import (
    BEST,
    LAST,
    SETTINGS,
    Epoch,
    create_run,
    latest_run,
    read_settings,
)
from polu_export.training.settings import Settings
from polu_export.util.options import given, refuse_rest, take


def train(
    data: Data | None = None,
    out_dir: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    report: Callable[[Epoch], None] = lambda _: None,
    describe: Callable[[str], None] = lambda _: None,
    **keywords: Any,
) -> Path:
    """Train a network and give the path of its best checkpoint.

    The keywords are the flags of `polu-export train`, such as `recipe="paper"` or `width=0.5`, and
    any other field of a recipe. `describe` is told what was found in `data`, and `report` of each
    epoch.
    """
    folder, device = (
        None if out_dir is None else Path(out_dir),
        take(DeviceOptions, keywords).device,
    )
    options = _options(keywords)
    with claim_hardware(device) as hardware:
        start: Any = None
        dataset = None
        if hardware.rank == 0:
            *start, dataset = (_reopen if resume else _begin)(data, folder, options, describe)
        folder, settings = hardware.from_leader(start)
        assert folder
        try:
            fit(folder, settings, dataset or open_dataset(settings.data, "train"), hardware, report)
        except PoluError:
            if not resume and hardware.rank == 0 and not (folder / LAST).exists():
                for name in (SETTINGS, ".lock"):  # So that the mended command can use the folder.
                    (folder / name).unlink(missing_ok=True)
            raise
    return Path(folder, BEST)


def _options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, as fields of the settings."""
    refuse_rest({name: keywords[name] for name in UNUSED_HINTS if name in keywords})
    uncapped = keywords.get("max_slope", 1) is None
    options = given(take(RunSize, keywords)) | given(take(TrainOptions, keywords))
    if options.pop("exact_gradient", False) or uncapped:
        if "max_slope" in options:
            raise PoluError("choose one of --max-slope and --exact-gradient")
        options["max_slope"] = None
    if len(options.get("size", ())) == 1:
        options["size"] *= 2
    return options | {name: value for name, value in keywords.items() if value is not None}


def _begin(
    data: Data | None, folder: Path | None, options: dict[str, Any], describe: Callable[[str], None]
) -> tuple[Path, Settings, Dataset]:
    if data is None:
        raise PoluError("a new run needs --data")
    dataset = open_dataset(data, "train")
    describe(dataset.describe())
    settings = plan(data, dataset, **options)
    describe(f"Each picture is {settings.transform.describe()}.")
    return create_run(folder, settings), settings, dataset


def _reopen(
    data: Data | None, folder: Path | None, options: dict[str, Any], describe: Callable[[str], None]
) -> tuple[Path, Settings, Dataset]:
    folder = folder or latest_run()
    settings = read_settings(folder)
    if data is not None:  # The data may have moved.
        settings = msgspec.structs.replace(settings, data=locate(data))
    saved = msgspec.structs.asdict(settings) | {"size": settings.contract.shape[1:]}
    saved["recipe"] = settings.recipe or {"sgd": "paper"}.get(settings.optimizer, "short")
    if settings.architecture:
        saved |= msgspec.structs.asdict(settings.architecture)
    if start := settings.start:
        saved |= start.hints | (start.to_polu or {}) | {"init": start.init}
        saved |= {"activation": "polu"} if start.to_polu else {}
    for name, value in options.items():
        if _plain(saved.get(name)) != _plain(value) and not _same_source(saved.get(name), value):
            raise PoluError(
                f"{folder} began with {name} {saved.get(name)}, and cannot resume with {value}"
            )
    dataset = open_dataset(settings.data, "train")
    describe(dataset.describe())
    return folder, settings, dataset


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _same_source(saved: Any, value: Any) -> bool:
    """A run records a path in full, and a published model with its revision."""
    if not isinstance(saved, str) or not isinstance(value, str | os.PathLike):
        return False
    file, _, factory = str(value).rpartition(":")
    spellings = (locate(value), f"{locate(file)}:{factory}")
    return saved in spellings or saved.startswith(f"{value}@")
