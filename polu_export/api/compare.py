"""`compare`: the paper's experiments, several at a time."""

import math
import multiprocessing
import signal
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from polu_export.data.open import DataSource, locate, open_dataset
from polu_export.errors import PoluError
from polu_export.training.choices import choose_settings
from polu_export.training.options import CompareOptions, DeviceOptions, Request, RunSize
from polu_export.training.paper.claim import claim
from polu_export.training.paper.experiments import COLUMNS, Outcome, list_trials
from polu_export.training.paper.report import write_report
from polu_export.training.paper.trials import OUTCOME, Setup, read_outcomes, run_trial
from polu_export.util.machine import usable_cores
from polu_export.util.options import given, refuse_rest, take
from polu_export.util.progress import progress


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
    pending = [trial for trial in trials if not (folder / trial.name / OUTCOME).exists()]
    needed = {COLUMNS[trial.column][0] for trial in pending}
    for name in needed:
        if open_dataset(data[name], "test").split is None:
            raise PoluError(f"{data[name]} has no test split to compare on")
        choose_settings(DataSource(data[name]), Request.of(**options))
    claim(folder, options, {name: data[name] for name in needed})
    setup = Setup(folder, data, options, max(1, usable_cores() // chosen.jobs), device, deadline)
    others, left = set(multiprocessing.active_children()), len(pending)
    # A fresh process for each trial frees its compiled code and its device memory.
    ignore_ctrl_c = (signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(
        chosen.jobs, None, signal.signal, ignore_ctrl_c, max_tasks_per_child=1
    )
    try:
        with progress("Comparing", len(trials), len(trials) - left) as advance:
            runs = [pool.submit(run_trial, setup, trial) for trial in pending]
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
