"""Setting up a run's loop: its network, its images and its limits."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch
from torch import nn

from polu_export.data.open import DataSource
from polu_export.errors import PoluError
from polu_export.frontend.source import Source
from polu_export.models.devices import move
from polu_export.models.nin import NIN
from polu_export.training.division import validation_and_training
from polu_export.training.finetune.initial import Transferred, warm_start
from polu_export.training.finetune.transfer import reopen_start, transfer
from polu_export.training.folder import LAST, hold_run, kept_source
from polu_export.training.hardware import Hardware
from polu_export.training.images import Images, require_room
from polu_export.training.loop import Loop
from polu_export.training.objective import Objective
from polu_export.training.saving import State, as_program, restore
from polu_export.training.settings import NewNin, Settings
from polu_export.training.step import Stepper
from polu_export.util.machine import usable_memory

# Compiling takes about a minute, which this many full-width 32x32 images repay.
_COMPILE_FROM = {"cpu": 50_000, "cuda": 1_000_000}
_SMALL_BATCH = 2**17  # pixels: no network's step on so few needs to be sized first


@contextmanager
def prepared_loop(
    folder: Path, settings: Settings, data: DataSource, hardware: Hardware, source: Source | None
) -> Iterator[Loop]:
    """At the start, or at the folder's last checkpoint. `source` is given if it is open already."""
    parts = validation_and_training(data, settings)
    batch = min(settings.batch_size, len(parts[1])) // hardware.processes * hardware.processes
    if batch < 2 * hardware.processes:
        raise PoluError("a batch must hold at least two images for each process")
    with ExitStack() as stack:
        if hardware.rank == 0:
            stack.enter_context(hold_run(folder))
        made = _build(settings, folder, source)
        model = made.network
        objective = Objective(model, settings, hardware.bfloat16)
        scratch = folder if folder.is_dir() else Path(tempfile.gettempdir())
        _require_memory(objective, batch // hardware.processes, hardware)
        require_room(sum(map(len, parts)), settings.contract, scratch)
        move(model, hardware.device)
        validation, train = (
            stack.enter_context(closing(Images(part, settings.contract, hardware.device, scratch)))
            for part in parts
        )
        state = State(len(train), hardware.processes, validation.fingerprint + train.fingerprint)
        resumes = hardware.from_leader((folder / LAST).exists())
        if not resumes and settings.init:
            warm_start(made, objective, train, batch)
        elif not resumes and isinstance(model, NIN):
            model.preprocess.fit(train)
            if settings.head_gain is not None:
                _start_as_he(model, settings.head_gain)
        stepper = Stepper(
            model, settings, hardware, _should_compile(settings, len(train), hardware)
        )
        if resumes:
            state = restore(folder / LAST, stepper, state, hardware)
        yield Loop(folder, settings, hardware, stepper, state, train, validation, batch)


def _build(settings: Settings, folder: Path, source: Source | None) -> Transferred:
    if isinstance(start := settings.start, NewNin):
        torch.manual_seed(settings.seed)
        return Transferred(NIN(start.architecture))
    source = source or reopen_start(start, kept_source(folder), settings.seed)
    torch.manual_seed(settings.seed)
    made = transfer(source, start)
    if start.architecture is None:
        as_program(made.network, settings)  # If it cannot be stored, say so before the work.
    return made


@torch.no_grad()
def _start_as_he(network: NIN, head_gain: float) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    network.classifier.weight.mul_(head_gain)
    network.classifier.bias.zero_()


def _require_memory(objective: Objective, batch: int, hardware: Hardware) -> None:
    if batch * math.prod(objective.settings.contract.shape[1:]) <= _SMALL_BATCH:
        return
    on_gpu = hardware.device.type == "cuda"
    needed, room = (
        objective.saved_bytes(batch),
        torch.cuda.mem_get_info()[1] if on_gpu else usable_memory(),
    )
    if needed > room:
        raise PoluError(
            f"a step on {batch} images needs about {needed / 1e9:.1f} GB, and there are "
            f"{room / 1e9:.1f}: lower --size or --batch-size"
        )


def _should_compile(settings: Settings, images: int, hardware: Hardware) -> bool:
    if settings.compile is not None or settings.architecture is None:
        return bool(settings.compile) and hardware.can_compile
    network = settings.architecture
    work = settings.epochs * images * network.width * math.prod(network.size) / 1024
    # On a CPU, only PReLU gains: torch's own backward pass for it is slow.
    gains = hardware.device.type == "cuda" or network.activation == "prelu"
    return hardware.can_compile and gains and work >= _COMPILE_FROM[hardware.device.type]
