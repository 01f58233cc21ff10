"""`train`: starting and resuming runs."""

import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from msgspec.structs import asdict as fields_of
from msgspec.structs import replace

from polu_export.data.open import Data, DataSource, locate
from polu_export.data.options import DataOptions
from polu_export.errors import PoluError
from polu_export.training.choices import choose_settings
from polu_export.training.folder import (
    BEST,
    LAST,
    Epoch,
    abandon_run,
    create_run,
    keep_source,
    latest_run,
    read_settings,
)
from polu_export.training.hardware import claim_hardware
from polu_export.training.options import DeviceOptions, Request
from polu_export.training.prepare import prepared_loop
from polu_export.training.settings import Settings, Transfer
from polu_export.util.options import given, take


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
    device, reading = take(DeviceOptions, keywords).device, take(DataOptions, keywords)
    request, folder = Request.of(**keywords), None if out_dir is None else Path(out_dir)
    with claim_hardware(device) as hardware:
        leads, source, found = hardware.rank == 0, None, None
        settings: Any = None
        if leads and resume:
            folder = folder or latest_run()
            settings = _reopened(folder, data, request, reading)
        elif leads:
            if data is None:
                raise PoluError("a new run needs --data")
            settings, source = choose_settings(found := DataSource(data, reading), request)
            folder = create_run(folder, settings)
        folder, settings = hardware.from_leader((folder, settings))
        assert folder
        found = found or DataSource(settings.data, settings.reading)
        try:
            if leads:
                _describe(found, settings, describe)
            if source and settings.init and Path(settings.init).exists():
                keep_source(folder, Path(settings.init))
            with prepared_loop(folder, settings, found, hardware, source) as loop:
                loop.run(report)
        except PoluError:
            if leads and not resume and not (folder / LAST).exists():
                abandon_run(folder)
            raise
    return folder / BEST


def _describe(data: DataSource, settings: Settings, describe: Callable[[str], None]) -> None:
    describe(data.open("train").describe())
    mirrored = "It may be mirrored." if settings.flip else "None is mirrored without --flip."
    resized = settings.contract.for_pictures().describe()
    describe(f"Each picture is {resized}. {mirrored * settings.augment}".strip())
    data.report_copies("validation", "test")


def _reopened(folder: Path, data: Data | None, request: Request, reading: DataOptions) -> Settings:
    """What is asked again must be what the run began with, unless a file has moved."""
    settings = read_settings(folder)
    if data is not None:
        settings = replace(settings, data=locate(data))
    saved = fields_of(settings) | asdict(settings.reading) | {"size": settings.contract.shape[1:]}
    saved |= fields_of(settings.architecture) if settings.architecture else {}
    if isinstance(settings.start, Transfer):
        settings = replace(settings, start=(start := _moved(settings.start, request)))
        saved |= start.hints | (start.to_polu or {}) | {"init": start.init}
        saved |= {"activation": "polu"} if start.to_polu else {}
    for name, value in (request.changes | given(request.hints) | given(reading)).items():
        if _plain(saved.get(name)) != _plain(value) and not _same_source(saved.get(name), value):
            raise PoluError(
                f"{folder} began with {name} {saved.get(name)}, and cannot resume with {value}"
            )
    return settings


def _moved(start: Transfer, request: Request) -> Transfer:
    init, model, was = request.options.init, request.hints.model, Path(start.init or "")
    if init and was.is_absolute() and not was.exists():
        start = replace(start, init=locate(init))
    code = str(start.hints.get("model")).rpartition(":")[0]
    if model and code.endswith(".py") and not Path(code).exists():
        start = replace(start, hints=start.hints | {"model": model})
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
