"""How a run starts from a source, and what its result will take and give."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from polu_export.data.dataset import Dataset
from polu_export.data.open import locate
from polu_export.data.transform import Transform
from polu_export.errors import PoluError
from polu_export.frontend.hints import HUB, Hints
from polu_export.frontend.source import Source
from polu_export.frontend.trace import describe_source
from polu_export.models.architecture import Architecture
from polu_export.training.finetune.transfer import open_start
from polu_export.training.images import usual_size
from polu_export.training.options import Request
from polu_export.training.settings import Transfer
from polu_export.util.options import given, spelled

_OF_POLU = ("exponent", "max_slope")


def choose_transfer(request: Request, dataset: Dataset) -> tuple[Transfer, Source]:
    init, hints = request.options.init, request.hints
    if not isinstance(hints.model, str | None):
        raise PoluError("train needs --model as MODULE:FACTORY, so that the run can be resumed")
    if size := request.changes.get("size"):
        hints = replace(hints, input_shape=(3, *size))
    if init is None:
        hints = _from_nothing(hints, dataset)
    to_polu, source = _conversion(request), open_start(init, hints, request.options.seed or 0)
    own = describe_source(source)
    own.for_pictures()
    if len(own.shape) != 3:
        raise PoluError("to be trained, a network must take [channels, height, width]")
    if own.values != "logits" and own.task != "classes":
        raise PoluError("the network ends in a sigmoid: train it without that last layer")
    classes = dataset.classes
    if own.classes and own.task == "classes" and sorted(own.classes) == sorted(classes):
        classes = own.classes
    contract = msgspec.structs.replace(
        own, output_shape=(len(classes),), task="classes", classes=classes, class_ids=None
    )
    nin = source.network.architecture
    if nin and nin.activation == "polu":
        to_polu = None
    nin = _resized(nin, contract.for_pictures(), classes) if nin and not to_polu else None
    if source.origin.repository:
        init = f"{HUB}{source.origin.repository}@{source.origin.revision}"
    if hints.model and (parts := str(hints.model).rpartition(":"))[0].endswith(".py"):
        hints = replace(hints, model=f"{locate(parts[0])}:{parts[2]}")
    init = locate(init) if init else None
    return Transfer(init, given(hints), to_polu, contract, nin), source


def _from_nothing(hints: Hints, dataset: Dataset) -> Hints:
    """What the user leaves open follows from the data."""
    shape = hints.input_shape or (3, *usual_size(dataset))
    if hints.mean or hints.std or len(shape) != 3:
        return replace(hints, input_shape=shape)
    pixels = np.concatenate(list(dataset.sample(256).batches(Transform.of((32, 32))))) / 255
    axes = (0, 2, 3) if shape[0] == 3 else None
    mean, std = (
        tuple(np.ravel(v).round(4).tolist()) for v in (pixels.mean(axes), pixels.std(axes) + 0.004)
    )
    return replace(hints, input_shape=shape, mean=mean, std=std)


def _conversion(request: Request) -> dict[str, Any] | None:
    changes, activation, variant = (
        request.changes,
        request.options.activation,
        request.hints.variant,
    )
    polu = {name: changes[name] for name in _OF_POLU if name in changes}
    if others := changes.keys() & {*Architecture.__struct_fields__} - {*polu, "activation", "size"}:
        raise PoluError(f"{spelled(min(others))} applies only to a new NIN")
    if activation not in (None, "polu") or (polu and not activation):
        raise PoluError("a network's own activations can be replaced only by --activation polu")
    polu |= {"variant": variant} if variant else {}
    return polu | {"keep_answers": request.options.init is not None} if activation else None


def _resized(
    architecture: Architecture, transform: Transform, classes: tuple[str, ...]
) -> Architecture:
    return msgspec.structs.replace(
        architecture,
        classes=classes,
        size=transform.crop,
        resize=None if transform.resize == transform.crop else min(transform.resize),
        stretch=transform.stretch,
        interpolation=transform.interpolation,
        antialias=transform.antialias,
    )
