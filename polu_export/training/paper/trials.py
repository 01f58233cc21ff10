"""Running one trial. Each has its own run folder, so a comparison resumes where it stopped."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from polu_export.data.open import DataSource, open_dataset
from polu_export.frontend.readers.dispatch import load
from polu_export.runtime.backends.module import Module
from polu_export.runtime.engine import Engine
from polu_export.runtime.evaluation import evaluate
from polu_export.training.choices import choose_settings
from polu_export.training.folder import BEST, SETTINGS, create_run, read_settings
from polu_export.training.hardware import claim_hardware
from polu_export.training.loop import DivergedError, OutOfTimeError
from polu_export.training.options import Request
from polu_export.training.paper.experiments import COLUMNS, NETWORKS, Outcome, Trial
from polu_export.training.prepare import prepared_loop
from polu_export.training.settings import Settings
from polu_export.util.files import write_text
from polu_ops.module import polu_layers

OUTCOME = "outcome.json"
_LEAST_SECONDS = 30  # With less time left, a trial would only read its images.


@dataclass(frozen=True)
class Setup:
    folder: Path
    data: dict[str, str]
    options: dict[str, Any]  # `train`'s
    threads: int
    device: str
    deadline: float


def read_outcomes(folder: Path) -> list[Outcome]:
    files = sorted(folder.glob(f"*/{OUTCOME}"))
    return [msgspec.json.decode(file.read_bytes(), type=Outcome) for file in files]


def run_trial(setup: Setup, trial: Trial) -> Outcome | None:
    """In a process of its own. None if the time ran out."""
    if time.time() > setup.deadline - _LEAST_SECONDS:
        return None
    folder, (name, augment) = setup.folder / trial.name, COLUMNS[trial.column]
    torch.set_num_threads(setup.threads)
    os.environ["OMP_NUM_THREADS"] = str(setup.threads)  # Reading pictures follows this.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # So that killing a trial leaves no helpers.
    data = DataSource(setup.data[name])
    if not (folder / SETTINGS).exists():
        own = NETWORKS[trial.network][1] | {"seed": trial.seed, "augment": augment, "flip": True}
        create_run(folder, choose_settings(data, Request.of(**setup.options, **own))[0])
    settings = msgspec.structs.replace(read_settings(folder), data=setup.data[name])
    with claim_hardware(setup.device) as hardware:
        try:
            with prepared_loop(folder, settings, data, hardware, None) as loop:
                loop.deadline = setup.deadline
                history = loop.run(lambda _: None)
            error, exponents = _test(load(folder / BEST), settings, hardware.device)
            outcome = Outcome(trial.network, trial.column, trial.seed, error, history, exponents)
        except DivergedError:
            outcome = Outcome(trial.network, trial.column, trial.seed, None, [], [])
        except OutOfTimeError:
            return None
    write_text(folder / OUTCOME, msgspec.json.encode(outcome).decode())
    return outcome


def _test(
    model: torch.nn.Module, settings: Settings, device: torch.device
) -> tuple[float, list[float]]:
    model.to(device)
    backend = Module(lambda x: model(x.to(device)).cpu())
    with Engine(lambda _: backend, chunk=32, own_threads=True) as engine:
        top1 = evaluate(engine, open_dataset(settings.data, "test"), settings.contract).top1
    layers = polu_layers(model)
    return round(100 - top1, 4), [round(layer.exponent.mean().item(), 4) for layer in layers]
