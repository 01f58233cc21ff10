"""A run's two checkpoints: the best network, and the state to resume from."""

from pathlib import Path

import msgspec
import torch
from torch import nn

from polu_export.errors import PoluError, explained
from polu_export.formats.pt2 import dump_pt2
from polu_export.models import checkpoint
from polu_export.models.copying import copy_module
from polu_export.models.devices import move
from polu_export.models.modes import set_mode
from polu_export.package.contract import CONTRACT_KEY
from polu_export.training.folder import Epoch
from polu_export.training.hardware import Hardware
from polu_export.training.settings import Settings
from polu_export.training.step import Stepper


class State(msgspec.Struct):
    """How far a run has come."""

    images: int
    processes: int
    data: str | None = None  # a checksum of every pixel and label
    step: int = 0
    totals: tuple[float, float] = (0.0, 0.0)  # loss and error, summed over this epoch's steps
    seconds: float = 0.0
    history: list[Epoch] = []


def as_program(model: nn.Module, settings: Settings) -> bytes:
    from polu_export.frontend.networks.programs import export_program

    contract = settings.contract
    plain = set_mode(move(copy_module(model), "cpu"), training=False)
    for parameter in plain.parameters():
        parameter.data = parameter.data.contiguous()
    with explained("the trained network could not be stored without its code"):
        program = export_program(plain, torch.full((2, *contract.shape), 0.5), [0])
        return dump_pt2(program, {CONTRACT_KEY: contract.to_json().encode()})


def save_best(path: Path, model: nn.Module, settings: Settings) -> None:
    if settings.architecture:
        _save_weights(path, model, settings)
    else:
        content = bytearray(as_program(model, settings))
        checkpoint.write(path, program=torch.frombuffer(content, dtype=torch.uint8))


def save_last(path: Path, stepper: Stepper, settings: Settings, state: State) -> None:
    optimizers = [optimizer.state_dict() for optimizer in stepper.optimizers]
    progress = msgspec.to_builtins(state)
    _save_weights(path, stepper.objective.model, settings, progress=progress, optimizers=optimizers)


def _save_weights(path: Path, model: nn.Module, settings: Settings, **extra: object) -> None:
    if settings.architecture:
        extra["architecture"] = msgspec.to_builtins(settings.architecture)
    checkpoint.write(path, state_dict=checkpoint.weights_of(model), **extra)


def restore(path: Path, stepper: Stepper, fresh: State, hardware: Hardware) -> State:
    with explained(f"cannot resume from {path}"):
        read = hardware.rank == 0  # Other machines need not see the folder.
        saved = torch.load(path, map_location="cpu", weights_only=True) if read else {}
        saved = hardware.from_leader(saved)
        checkpoint.is_checkpoint(saved)
        state = msgspec.convert(saved["progress"], State)
        if (state.images, state.processes) != (fresh.images, fresh.processes):
            raise PoluError(
                f"the run began with {state.images} images and {state.processes} process(es), "
                f"not {fresh.images} and {fresh.processes}"
            )
        if state.data not in (None, fresh.data):
            raise PoluError("the run began with other data: its images or labels have changed")
        checkpoint.load_weights(stepper.objective.model, saved["state_dict"])
        stepper.load_optimizers(saved["optimizers"])
    return msgspec.structs.replace(state, data=fresh.data)
