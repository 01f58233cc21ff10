"""The training loop. Random draws follow from the seed and the step, so a run resumes exactly."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from polu_export.errors import PoluError
from polu_export.models.copying import copy_module
from polu_export.training.curves import draw_curves
from polu_export.training.finetune.head import calibrate_head
from polu_export.training.folder import BEST, CURVES, LAST, Epoch, write_metrics
from polu_export.training.hardware import Hardware
from polu_export.training.images import Images
from polu_export.training.objective import Objective
from polu_export.training.saving import State, save_best, save_last
from polu_export.training.settings import Settings
from polu_export.training.step import Stepper
from polu_export.util.progress import progress

SAVE_SECONDS = 30
_NORM_BATCHES = 8


class DivergedError(PoluError):
    """The loss or the weights stopped being finite."""


class OutOfTimeError(PoluError):
    """The run was saved and stopped at its deadline."""


@dataclass
class Loop:
    folder: Path
    settings: Settings
    hardware: Hardware
    stepper: Stepper
    state: State
    train: Images
    validation: Images
    batch: int
    deadline: float = math.inf  # as `time.time()`

    def run(self, report: Callable[[Epoch], None]) -> list[Epoch]:
        self._rows = self.train.rows(self.settings.balance)
        self._steps = len(self._rows) // self.batch  # in one epoch
        state, total = self.state, self._steps * self.settings.epochs
        leader = self.hardware.rank == 0
        self._clock = self._saved_at = time.monotonic()
        with progress("Training", total, state.step, shown=leader) as advance:
            while state.step < total:
                order = self._order(state.step // self._steps)
                self._train_epoch(order, total, advance)
                self._end_epoch(order)
                if leader:
                    report(state.history[-1])
        if leader:
            draw_curves(self.folder / CURVES, state.history)
        return state.history

    def _seed(self, *key: int) -> int:
        return int(np.random.SeedSequence([self.settings.seed, *key]).generate_state(1)[0])

    def _reseed(self, *key: int) -> None:
        on_gpu = self.hardware.device.type == "cuda"
        (torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed)(
            self._seed(*key)
        )

    def _order(self, epoch: int) -> torch.Tensor:
        order = np.random.default_rng(self._seed(0, epoch)).permutation(len(self._rows))
        return self._rows[order[: self._steps * self.batch]].to(self.hardware.device)

    def _train_epoch(self, order: torch.Tensor, total: int, advance: Callable[[int], None]) -> None:
        state, hardware, batches = self.state, self.hardware, order.split(self.batch)
        totals = torch.tensor(state.totals, device=hardware.device)
        for index in range(state.step % self._steps, self._steps):
            self._reseed(1, state.step, hardware.rank)
            rows = batches[index][hardware.rank :: hardware.processes]
            totals += self.stepper.step(
                self.train[rows], self.train.labels[rows], state.step / total
            )
            state.step += 1
            advance(1)
            last = index == self._steps - 1
            if last or hardware.device.type == "cpu" or index % 100 == 0:  # It stalls a GPU.
                state.totals = (float(totals[0]), float(totals[1]))
                if not math.isfinite(state.totals[0]):
                    raise self._diverged("the loss")
                late = time.time() > self.deadline
                if not last and (late or time.monotonic() - self._saved_at > SAVE_SECONDS):
                    self._save()
                    if late:
                        raise OutOfTimeError(f"stopped at step {state.step} of {total}")

    def _end_epoch(self, order: torch.Tensor) -> None:
        state, stepper = self.state, self.stepper
        loss, error = (value / self._steps for value in state.totals)
        self._reseed(2, state.step)
        stepper.refresh_norms(self.train.batches(order[: _NORM_BATCHES * self.batch], self.batch))
        held_out = stepper.error(
            self.validation.batches(self.validation.rows(self.settings.balance), self.batch)
        )
        self._tick()
        state.history.append(
            Epoch(len(state.history) + 1, loss, 100 * error, held_out, state.seconds)
        )
        state.totals, state.seconds = (0.0, 0.0), 0.0
        errors = [row.validation_error for row in state.history]
        self._save(best=self.settings.keeps(errors, len(self.validation)))

    def _tick(self) -> None:
        now = time.monotonic()
        self.state.seconds += now - self._clock
        self._clock = now

    def _save(self, best: bool = False) -> None:
        if self.hardware.rank != 0:
            return
        model = self.stepper.objective.model
        tensors = [*model.parameters(), *model.buffers()]
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise self._diverged("a weight")
        self._tick()
        # LAST goes last: a run killed before it repeats these steps and writes the same files.
        if best:
            save_best(self.folder / BEST, self._result(), self.settings)
        write_metrics(self.folder, self.state.history)
        save_last(self.folder / LAST, self.stepper, self.settings, self.state)
        self._saved_at = time.monotonic()

    def _result(self) -> nn.Module:
        """The network as it is kept, while training goes on with its own."""
        trained, rows = self.stepper.objective, torch.arange(len(self.validation))
        if not self.settings.calibrate:
            return trained.model
        objective = Objective(copy_module(trained.model), self.settings, trained.in_bfloat16)
        objective.layout = trained.layout
        calibrate_head(objective, lambda: self.validation.batches(rows, self.batch))
        return objective.model

    def _diverged(self, what: str) -> DivergedError:
        network = self.settings.architecture
        exact = network and network.activation == "polu" and network.max_slope is None
        advice = "drop --exact-gradient" if exact else "lower --learning-rate"
        last = self.folder / LAST
        kept = f"the last good checkpoint is {last}" if last.exists() else "nothing was saved yet"
        return DivergedError(
            f"{what} became non-finite by step {self.state.step}: {advice}; {kept}"
        )
