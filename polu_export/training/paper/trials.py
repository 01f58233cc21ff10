"""Running the trials. Each has its own run folder, so a comparison resumes where it stopped."""

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from polu_export.data.open import DataSource, locate, open_dataset
from polu_export.errors import PoluError
from polu_export.frontend.load import load
from polu_export.runtime.backends.module import Module
from polu_export.runtime.engine import Engine
from polu_export.runtime.evaluation import evaluate
from polu_export.training.fit import fit
from polu_export.training.hardware import claim_hardware
from polu_export.training.loop import DivergedError, OutOfTimeError
from polu_export.training.options import CompareOptions, DeviceOptions, RunSize
from polu_export.training.paper.claim import claim
from polu_export.training.paper.experiments import COLUMNS, NETWORKS, Outcome, Trial, list_trials
from polu_export.training.paper.report import write_report
from polu_export.training.plan import plan
from polu_export.training.run import BEST, SETTINGS, create_run, read_settings
from polu_export.training.settings import Settings
from polu_export.util.files import write_text
from polu_export.util.machine import usable_cores
from polu_export.util.options import given, refuse_rest, take
from polu_export.util.progress import progress
from polu_ops.module import polu_layers

_OUTCOME = "outcome.json"
_LEAST_SECONDS = 30  # With less time left, a trial would only read its images.


@dataclass(frozen=True)
class _Setup:
    folder: Path
    data: dict[str, str]
    options: dict[str, Any]  # `train`'s
    threads: int
    device: str
    deadline: float


def compare(
    folder: Path, report: Callable[[Outcome], None] = lambda _: None, **keywords: Any
) -> tuple[Path, int]:
    """Run what is not yet done. Gives the path of the tables, and how many trials are left."""
    chosen, device = take(CompareOptions, keywords), take(DeviceOptions, keywords).device
    options = {"recipe": "paper"} | given(take(RunSize, keywords))
    refuse_rest(keywords)
    deadline = math.inf if chosen.minutes is None else time.time() + 60 * chosen.minutes
    data = {"cifar10": locate(chosen.cifar10), "cifar100": locate(chosen.cifar100)}
    trials = list_trials(chosen.experiments, chosen.columns, chosen.seeds)
    pending = [trial for trial in trials if not (folder / trial.name / _OUTCOME).exists()]
    needed = {COLUMNS[trial.column][0] for trial in pending}
    for name in needed:
        if open_dataset(data[name], "test").split is None:
            raise PoluError(f"{data[name]} has no test split to compare on")
        plan(DataSource(data[name]), **options)
    claim(folder, options, {name: data[name] for name in needed})
    setup = _Setup(folder, data, options, max(1, usable_cores() // chosen.jobs), device, deadline)
    others, left = set(multiprocessing.active_children()), len(pending)
    # A fresh process for each trial frees its compiled code and its device memory.
    ignore_ctrl_c = (signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(
        chosen.jobs, None, signal.signal, ignore_ctrl_c, max_tasks_per_child=1
    )
    try:
        with progress("Comparing", len(trials), len(trials) - left) as advance:
            runs = [pool.submit(_run_trial, setup, trial) for trial in pending]
            for run in as_completed(runs):
                if not run.cancelled() and (outcome := run.result()):
                    report(outcome)
                    advance(1)
                    left -= 1
                elif not run.cancelled():
                    for other in runs:
                        other.cancel()
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()  # Each resumes from its last checkpoint.
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        tables = write_report(folder, read_outcomes(folder), options)
    return tables, left


def read_outcomes(folder: Path) -> list[Outcome]:
    files = sorted(folder.glob(f"*/{_OUTCOME}"))
    return [msgspec.json.decode(file.read_bytes(), type=Outcome) for file in files]


def _run_trial(setup: _Setup, trial: Trial) -> Outcome | None:
    """In a process of its own. None if the time ran out."""
    if time.time() > setup.deadline - _LEAST_SECONDS:
        return None
    folder, (name, augment) = setup.folder / trial.name, COLUMNS[trial.column]
    torch.set_num_threads(setup.threads)
    os.environ["OMP_NUM_THREADS"] = str(setup.threads)  # Reading pictures follows this.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # So that killing a trial leaves no helpers.
    data = DataSource(setup.data[name])
    if not (folder / SETTINGS).exists():
        own: dict[str, Any] = NETWORKS[trial.network][1] | {"seed": trial.seed}
        own |= {"augment": augment, "flip": True}
        create_run(folder, plan(data, **setup.options, **own))
    settings = msgspec.structs.replace(read_settings(folder), data=setup.data[name])
    with claim_hardware(setup.device) as hardware:
        try:
            history = fit(folder, settings, data, hardware, lambda _: None, setup.deadline)
            error, exponents = _test(load(folder / BEST), settings, hardware.device)
            outcome = Outcome(trial.network, trial.column, trial.seed, error, history, exponents)
        except DivergedError:
            outcome = Outcome(trial.network, trial.column, trial.seed, None, [], [])
        except OutOfTimeError:
            return None
    write_text(folder / _OUTCOME, msgspec.json.encode(outcome).decode())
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
