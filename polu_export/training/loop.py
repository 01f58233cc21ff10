"""The training loop. Random draws follow from the seed and the step, so a run resumes exactly."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import msgspec
import numpy as np
import torch

from polu_export.data.open import open_dataset
from polu_export.errors import PoluError, explained
from polu_export.models import checkpoint
from polu_export.models.nin import NIN
from polu_export.training.hardware import Hardware
from polu_export.training.recipe import Settings
from polu_export.training.run import BEST, LAST, Epoch, hold_run, write_metrics
from polu_export.training.step import Stepper
from polu_export.training.tensors import Tensors, load_tensors
from polu_export.util.progress import progress

MAX_VALIDATION = 2000
SAVE_SECONDS = 30
# Compiling takes about a minute, which this many full-width 32x32 images repay.
_COMPILE_FROM = {"cpu": 20_000, "cuda": 1_000_000}


class DivergedError(PoluError):
    """The loss or the weights stopped being finite."""


class State(msgspec.Struct):
    """How far a run has come."""

    images: int
    processes: int
    step: int = 0
    totals: tuple[float, float] = (0.0, 0.0)  # loss and error, summed over this epoch's steps
    seconds: float = 0.0
    history: list[Epoch] = []


def fit(
    folder: Path, settings: Settings, hardware: Hardware, report: Callable[[Epoch], None]
) -> list[Epoch]:
    """Train from the start, or from the folder's last checkpoint, to the end."""
    with hold_run(folder) if hardware.rank == 0 else nullcontext():
        dataset = open_dataset(settings.data, "train").sample(settings.limit)
        parts = dataset.divide(min(MAX_VALIDATION, max(1, len(dataset) // 10)))
        validation, train = (load_tensors(p, settings.architecture, hardware.device) for p in parts)
        return _Loop(folder, settings, hardware, train, validation).run(report)


class _Loop:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        hardware: Hardware,
        train: Tensors,
        validation: Tensors,
    ) -> None:
        self.folder, self.settings, self.hardware = folder, settings, hardware
        self.train, self.validation = train, validation
        images = len(train.labels)
        self.batch = min(settings.batch_size, images) // hardware.processes * hardware.processes
        if self.batch < 2 * hardware.processes:
            raise PoluError("a batch must hold at least two images for each process")
        self.steps = images // self.batch  # in one epoch
        self.state = State(images, hardware.processes)
        torch.manual_seed(settings.seed)
        self.model = NIN(settings.architecture)
        self.stepper = Stepper(self.model, settings, hardware, self._should_compile())
        if hardware.from_leader((folder / LAST).exists()):
            self._restore()
        else:
            self.model.preprocess.fit(train.pixels)

    def _should_compile(self) -> bool:
        if self.settings.compile is not None:
            return self.settings.compile and self.hardware.can_compile
        network = self.settings.architecture
        work = self.settings.epochs * self.state.images * network.width * math.prod(network.size)
        return self.hardware.can_compile and work / 1024 >= _COMPILE_FROM[self.hardware.device.type]

    def _restore(self) -> None:
        path = self.folder / LAST
        with explained(f"cannot resume from {path}"):
            read = self.hardware.rank == 0  # Other machines need not see the folder.
            saved = torch.load(path, map_location="cpu", weights_only=True) if read else {}
            saved = self.hardware.from_leader(saved)
            checkpoint.architecture_of(saved)
            state = msgspec.convert(saved["progress"], State)
            if (state.images, state.processes) != (self.state.images, self.state.processes):
                raise PoluError(
                    f"the run began with {state.images} images and {state.processes} process(es), "
                    f"not {self.state.images} and {self.state.processes}"
                )
            checkpoint.load_weights(self.model, saved["state_dict"])
            self.stepper.load_optimizers(saved["optimizers"])
            self.state = state

    def run(self, report: Callable[[Epoch], None]) -> list[Epoch]:
        state, total = self.state, self.steps * self.settings.epochs
        leader = self.hardware.rank == 0
        self.clock = self.saved_at = time.monotonic()
        with progress("Training", total, state.step, shown=leader) as advance:
            while state.step < total:
                self._train_epoch(total, advance)
                self._end_epoch()
                if leader:
                    report(state.history[-1])
        return state.history

    def _seed(self, *key: int) -> int:
        return int(np.random.SeedSequence([self.settings.seed, *key]).generate_state(1)[0])

    def _train_epoch(self, total: int, advance: Callable[[int], None]) -> None:
        state, hardware = self.state, self.hardware
        epoch, start = divmod(state.step, self.steps)
        order = np.random.default_rng(self._seed(0, epoch)).permutation(state.images)
        batches = torch.from_numpy(order).to(hardware.device).split(self.batch)
        totals = torch.tensor(state.totals, device=hardware.device)
        on_gpu = hardware.device.type == "cuda"
        reseed = torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed
        for index in range(start, self.steps):
            reseed(self._seed(1, state.step, hardware.rank))
            rows = batches[index][hardware.rank :: hardware.processes]
            rate = self.settings.rate(state.step / total)
            totals += self.stepper.step(self.train.pixels[rows], self.train.labels[rows], rate)
            state.step += 1
            advance(1)
            last = index == self.steps - 1
            if last or not on_gpu or index % 100 == 0:  # Reading the loss stalls a GPU.
                state.totals = (float(totals[0]), float(totals[1]))
                if not math.isfinite(state.totals[0]):
                    raise self._diverged("the loss")
                if not last and time.monotonic() - self.saved_at > SAVE_SECONDS:
                    self._save()

    def _end_epoch(self) -> None:
        state = self.state
        loss, error = (value / self.steps for value in state.totals)
        held_out = self.stepper.error(self.validation.pixels, self.validation.labels, self.batch)
        self._tick()
        best = all(held_out <= row.validation_error for row in state.history)
        state.history.append(
            Epoch(len(state.history) + 1, loss, 100 * error, held_out, state.seconds)
        )
        state.totals, state.seconds = (0.0, 0.0), 0.0
        self._save(best)

    def _tick(self) -> None:
        now = time.monotonic()
        self.state.seconds += now - self.clock
        self.clock = now

    def _save(self, best: bool = False) -> None:
        if self.hardware.rank != 0:
            return
        tensors = [*self.model.parameters(), *self.model.buffers()]
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise self._diverged("a weight")
        self._tick()
        # LAST goes last: a run killed before it repeats these steps and writes the same files.
        if best:
            checkpoint.save(self.model, self.folder / BEST)
        write_metrics(self.folder, self.state.history)
        checkpoint.save(
            self.model,
            self.folder / LAST,
            progress=msgspec.to_builtins(self.state),
            optimizers=[optimizer.state_dict() for optimizer in self.stepper.optimizers],
        )
        self.saved_at = time.monotonic()

    def _diverged(self, what: str) -> DivergedError:
        network = self.settings.architecture
        exact = network.activation == "polu" and network.max_slope is None
        advice = "drop --exact-gradient" if exact else "lower --learning-rate"
        last = self.folder / LAST
        kept = f"the last good checkpoint is {last}" if last.exists() else "nothing was saved yet"
        return DivergedError(
            f"{what} became non-finite by step {self.state.step}: {advice}; {kept}"
        )
