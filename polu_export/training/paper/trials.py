"""Running the trials. Each has its own run folder, so a comparison resumes where it stopped."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import msgspec
import torch

from polu_export.data.open import locate, open_dataset
from polu_export.errors import PoluError
from polu_export.frontend.load import load
from polu_export.models.nin import NIN
from polu_export.package.manifest import Contract
from polu_export.runtime.evaluate import accuracy
from polu_export.runtime.session import usable_cores
from polu_export.runtime.torch_files import torch_runner
from polu_export.training.hardware import claim_hardware
from polu_export.training.loop import DivergedError, fit
from polu_export.training.paper.claim import claim
from polu_export.training.paper.experiments import COLUMNS, EXPERIMENTS, NETWORKS, Outcome, Trial
from polu_export.training.paper.report import write_report
from polu_export.training.recipe import Settings
from polu_export.training.run import BEST, SETTINGS, create_run, read_settings
from polu_export.training.start import plan
from polu_export.util.files import write_text
from polu_export.util.progress import progress
from polu_ops.module import PoLU

_OUTCOME = "outcome.json"


def compare(
    folder: Path,
    data: Mapping[str, str],
    experiments: Sequence[str],
    seeds: int,
    options: dict[str, Any],
    jobs: int = 1,
    device: str = "auto",
    report: Callable[[Outcome], None] = lambda _: None,
) -> Path:
    """Run what is not yet done, and give the path of the tables. `options` are `train`'s."""
    cells = dict.fromkeys(cell for name in experiments for cell in EXPERIMENTS[name])
    trials = [Trial(network, column, seed) for seed in range(seeds) for network, column in cells]
    pending = [trial for trial in trials if not (folder / trial.name / _OUTCOME).exists()]
    needed = {COLUMNS[trial.column][0] for trial in pending}
    for name in needed:
        if open_dataset(data[name], "test").split is None:
            raise PoluError(f"{data[name]} has no test split to compare on")
        plan(data[name], **options)
    claim(folder, options, {name: data[name] for name in needed})
    located = {name: locate(source) for name, source in data.items()}
    others = set(multiprocessing.active_children())
    # A fresh process for each trial frees its compiled code and its device memory.
    ignore_ctrl_c = (signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(jobs, None, signal.signal, ignore_ctrl_c, max_tasks_per_child=1)
    try:
        runs = [pool.submit(_run_trial, folder, t, located, options, jobs, device) for t in pending]
        with progress("Comparing", len(trials), len(trials) - len(pending)) as advance:
            for run in as_completed(runs):
                report(run.result())
                advance(1)
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()  # Each resumes from its last checkpoint.
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        files = sorted(folder.glob(f"*/{_OUTCOME}"))
        outcomes = [msgspec.json.decode(file.read_bytes(), type=Outcome) for file in files]
        tables = write_report(folder, outcomes, options)
    return tables


def _run_trial(
    root: Path, trial: Trial, data: dict[str, str], options: dict[str, Any], jobs: int, device: str
) -> Outcome:
    folder, (dataset, augment) = root / trial.name, COLUMNS[trial.column]
    torch.set_num_threads(max(1, usable_cores() // jobs))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # So that killing a trial leaves no helpers.
    if not (folder / SETTINGS).exists():
        own: dict[str, Any] = NETWORKS[trial.network][1] | {"augment": augment, "seed": trial.seed}
        create_run(folder, plan(data[dataset], **options, **own))
    settings = msgspec.structs.replace(read_settings(folder), data=data[dataset])
    with claim_hardware(device) as hardware:
        try:
            history = fit(folder, settings, hardware, lambda _: None)
            error, exponents = _test(load(folder / BEST), settings, hardware.device)
            outcome = Outcome(trial.network, trial.column, trial.seed, error, history, exponents)
        except DivergedError:
            outcome = Outcome(trial.network, trial.column, trial.seed, None, [], [])
    write_text(folder / _OUTCOME, msgspec.json.encode(outcome).decode())
    return outcome


def _test(
    model: torch.nn.Module, settings: Settings, device: torch.device
) -> tuple[float, list[float]]:
    assert isinstance(model, NIN)
    model.to(device)
    network = settings.architecture
    contract = Contract(
        shape=(3, *network.size),
        unit_range=True,
        class_count=len(network.classes),
        classes=network.classes,
    )
    runner = torch_runner(lambda x: model(x.to(device)).cpu(), 128)
    top1 = accuracy(runner, open_dataset(settings.data, "test"), contract).top1
    layers = (module for module in model.modules() if isinstance(module, PoLU))
    return round(100 - top1, 4), [round(layer.exponent.mean().item(), 4) for layer in layers]
