"""Starting and resuming runs."""

import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from polu_export.data.open import Data, DataSource, locate
from polu_export.data.options import DataOptions
from polu_export.errors import PoluError
from polu_export.training.fit import fit
from polu_export.training.hardware import claim_hardware
from polu_export.training.options import UNUSED_HINTS, DeviceOptions, RunSize, TrainOptions
from polu_export.training.plan import plan
from polu_export.training.run import (
    BEST,
    LAST,
    Epoch,
    abandon_run,
    create_run,
    keep_source,
    latest_run,
    read_settings,
)
from polu_export.training.settings import Settings, Start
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
        source = None
        if hardware.rank == 0:
            *start, source = (_reopen if resume else _begin)(data, folder, options)
        folder, settings = hardware.from_leader(start)
        assert folder
        begins = not resume and hardware.rank == 0
        try:
            if source:
                _describe(source, settings, describe)
            if begins and (init := settings.start and settings.start.init) and Path(init).exists():
                keep_source(folder, Path(init))
            fit(
                folder,
                settings,
                source or DataSource(settings.data, settings.reading),
                hardware,
                report,
            )
        except PoluError:
            if begins and not (folder / LAST).exists():
                abandon_run(folder)
            raise
    return Path(folder, BEST)


def _options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, as fields of the settings."""
    refuse_rest({name: keywords[name] for name in UNUSED_HINTS if name in keywords})
    uncapped = keywords.get("max_slope", 1) is None
    options = given(take(RunSize, keywords)) | given(take(TrainOptions, keywords))
    options |= given(take(DataOptions, keywords))
    if options.pop("exact_gradient", False) or uncapped:
        if "max_slope" in options:
            raise PoluError("choose one of --max-slope and --exact-gradient")
        options["max_slope"] = None
    if options.get("scale") == 0:
        options["scale"] = None
    if len(options.get("size", ())) == 1:
        options["size"] *= 2
    return options | {name: value for name, value in keywords.items() if value is not None}


def _describe(data: DataSource, settings: Settings, describe: Callable[[str], None]) -> None:
    describe(data.open("train").describe())
    mirrored = "It may be mirrored." if settings.flip else "None is mirrored without --flip."
    describe(
        f"Each picture is {settings.transform.describe()}. {mirrored * settings.augment}".strip()
    )
    data.report_copies("validation", "test")


def _begin(
    data: Data | None, folder: Path | None, options: dict[str, Any]
) -> tuple[Path, Settings, DataSource]:
    if data is None:
        raise PoluError("a new run needs --data")
    source = DataSource(data, take(DataOptions, options))
    settings = plan(source, **options)
    return create_run(folder, settings), settings, source


def _reopen(
    data: Data | None, folder: Path | None, options: dict[str, Any]
) -> tuple[Path, Settings, DataSource]:
    folder = folder or latest_run()
    settings = read_settings(folder)
    if data is not None:  # The data may have moved.
        settings = msgspec.structs.replace(settings, data=locate(data))
    if settings.start:
        settings = msgspec.structs.replace(settings, start=_moved(settings.start, options))
    saved = msgspec.structs.asdict(settings) | asdict(settings.reading)
    saved |= {"size": settings.contract.shape[1:]}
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
    return folder, settings, DataSource(settings.data, settings.reading)


def _moved(start: Start, options: dict[str, Any]) -> Start:
    """A file that is no longer where the run found it may be named anew."""
    if (
        "init" in options
        and start.init
        and Path(start.init).is_absolute()
        and not Path(start.init).exists()
    ):
        start = msgspec.structs.replace(start, init=locate(options["init"]))
    code = str(start.hints.get("model")).rpartition(":")[0]
    if "model" in options and code.endswith(".py") and not Path(code).exists():
        start = msgspec.structs.replace(start, hints=start.hints | {"model": options["model"]})
    return start


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _same_source(saved: Any, value: Any) -> bool:
    """A run records a path in full, and a published model with its revision."""
    if not isinstance(saved, str) or not isinstance(value, str | os.PathLike):
        return False
    file, _, factory = str(value).rpartition(":")
    spellings = (locate(value), f"{locate(file)}:{factory}")
    return saved in spellings or saved.startswith(f"{value}@")
