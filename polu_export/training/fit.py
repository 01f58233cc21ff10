"""Setting a run up: its network, its images and its limits."""

import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from polu_export.data.open import DataSource
from polu_export.errors import PoluError
from polu_export.models.devices import move
from polu_export.models.nin import NIN
from polu_export.training.division import validation_and_training
from polu_export.training.hardware import Hardware
from polu_export.training.images import Images, require_room
from polu_export.training.initial import Prepared, initialize
from polu_export.training.loop import Loop
from polu_export.training.objective import Objective
from polu_export.training.run import LAST, Epoch, hold_run, kept_source
from polu_export.training.saving import State, as_program, restore
from polu_export.training.settings import Settings
from polu_export.training.step import Stepper
from polu_export.util.machine import usable_memory

# Compiling takes about a minute, which this many full-width 32x32 images repay.
_COMPILE_FROM = {"cpu": 50_000, "cuda": 1_000_000}
_SMALL_BATCH = 2**17  # pixels: no network's step on so few needs to be sized first


def fit(
    folder: Path,
    settings: Settings,
    data: DataSource,
    hardware: Hardware,
    report: Callable[[Epoch], None],
    deadline: float = math.inf,
) -> list[Epoch]:
    """Train from the start, or from the folder's last checkpoint, to the end."""
    parts = validation_and_training(data, settings)
    batch = min(settings.batch_size, len(parts[1])) // hardware.processes * hardware.processes
    if batch < 2 * hardware.processes:
        raise PoluError("a batch must hold at least two images for each process")
    with ExitStack() as stack:
        if hardware.rank == 0:
            stack.enter_context(hold_run(folder))
        torch.manual_seed(settings.seed)
        prepared = _build(settings, folder)
        model = prepared.network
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
        if not resumes:
            initialize(prepared, objective, train, batch)
        stepper = Stepper(
            model, settings, hardware, _should_compile(settings, len(train), hardware)
        )
        if resumes:
            state = restore(folder / LAST, stepper, state, hardware)
        loop = Loop(folder, settings, hardware, stepper, state, train, validation, batch, deadline)
        return loop.run(report)


def _build(settings: Settings, folder: Path) -> Prepared:
    if settings.start is None:
        assert settings.architecture
        return Prepared(NIN(settings.architecture))
    from polu_export.training.transfer import prepare

    prepared = prepare(settings, kept_source(folder))
    if settings.architecture is None:
        as_program(prepared.network, settings)  # If it cannot be stored, say so before the work.
    return prepared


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
