"""From the data and the user's options to the settings of a new run."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from polu_export.data.cifar import is_cifar
from polu_export.data.dataset import Dataset
from polu_export.data.open import Data, DataSource, locate
from polu_export.data.transform import Size, Transform
from polu_export.errors import PoluError
from polu_export.frontend.hints import HUB, Hints
from polu_export.models.architecture import Architecture
from polu_export.training.division import has_own_validation
from polu_export.training.recipes import RECIPES
from polu_export.training.settings import Settings, Start, make_settings
from polu_export.util.options import given, spelled, take

_POLU_OPTIONS = ("variant", "exponents", "exponent", "max_slope", "scale")
_FULL_RATE_IMAGES = 1000
_NIN_HINTS = ("resize", "interpolation", "stretch", "antialias", "variant")


def plan(data: DataSource, **options: Any) -> Settings:
    dataset = data.open("train")
    if len(dataset.classes) < 2 or len(np.unique(dataset.labels)) < 2 or len(dataset) < 4:  # type: ignore[arg-type]
        raise PoluError(f"{data} needs at least four labelled images, in at least two classes")
    dataset.labels_for(len(dataset.classes), dataset.classes)  # Each picture must have one.
    if options.get("activation", "polu") != "polu" and options.keys() & _POLU_OPTIONS:
        raise PoluError("the variant, exponent and slope options apply only to --activation polu")
    init, hints = options.pop("init", None), take(Hints, options)
    recipe = options.pop("recipe", "short" if init is None else "finetune")
    if init is None and hints.model is None:
        if others := given(hints).keys() - _NIN_HINTS:
            raise PoluError(f"{spelled(min(others))} applies only with --init or --model")
        size = options.pop("size", None) or _usual_size(dataset)
        options |= given(hints) | {"size": size, "classes": dataset.classes}
    else:
        options |= _start(init, hints, dataset, options)
    options.setdefault("flip", is_cifar(dataset.classes))
    if recipe == "finetune":  # Larger steps would learn a few pictures by heart.
        share = min(1, min(len(dataset), options.get("limit") or len(dataset)) / _FULL_RATE_IMAGES)
        options.setdefault("learning_rate", RECIPES[recipe]["learning_rate"] * share**2)
    if has_own_validation(data):
        options.setdefault("validation", "own")
    return make_settings(recipe, {"data": locate(data.path), "reading": data.options, **options})


def _usual_size(dataset: Dataset) -> Size:
    """The images' own, if that is small and uniform."""
    size, *others = dataset.sizes(32)
    return size if not others and min(size) >= 8 and max(size) <= 96 else (32, 32)


def _start(
    init: Data | None, hints: Hints, dataset: Dataset, options: dict[str, Any]
) -> dict[str, Any]:
    """Takes the options that describe the network out of `options`."""
    from polu_export.frontend.trace import describe_source
    from polu_export.training.transfer import open_start

    if not isinstance(hints.model, str | None):
        raise PoluError("train needs --model as MODULE:FACTORY, so that the run can be resumed")
    if size := options.pop("size", None):
        hints = replace(hints, input_shape=(3, *size))
    if init is None:
        hints = _from_nothing(hints, dataset)
    to_polu = _conversion(hints, options, keep_answers=init is not None)
    source = open_start(init, hints)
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
    architecture = source.architecture
    if architecture and architecture.activation == "polu":
        to_polu = None
    if architecture and not to_polu:
        architecture = _resized(architecture, contract.for_pictures(), classes)
    else:
        architecture = None
    if source.origin.repository:
        init = f"{HUB}{source.origin.repository}@{source.origin.revision}"
    if hints.model and (parts := str(hints.model).rpartition(":"))[0].endswith(".py"):
        hints = replace(hints, model=f"{locate(parts[0])}:{parts[2]}")
    start = Start(
        init=locate(init) if init else None, hints=given(hints), to_polu=to_polu, contract=contract
    )
    return {"start": start, "architecture": architecture}


def _from_nothing(hints: Hints, dataset: Dataset) -> Hints:
    """What the user leaves open follows from the data."""
    shape = hints.input_shape or (3, *_usual_size(dataset))
    if hints.mean or hints.std or len(shape) != 3:
        return replace(hints, input_shape=shape)
    pixels = np.concatenate(list(dataset.sample(256).batches(Transform.of((32, 32))))) / 255
    axes = (0, 2, 3) if shape[0] == 3 else None
    mean, std = (
        tuple(np.ravel(v).round(4).tolist()) for v in (pixels.mean(axes), pixels.std(axes) + 0.004)
    )
    return replace(hints, input_shape=shape, mean=mean, std=std)


def _conversion(hints: Hints, options: dict[str, Any], keep_answers: bool) -> dict[str, Any] | None:
    activation = options.pop("activation", None)
    polu: dict[str, Any] = {
        name: options.pop(name) for name in ("exponent", "max_slope") if name in options
    }
    if others := options.keys() & Architecture.__struct_fields__:
        raise PoluError(f"{spelled(min(others))} applies only to a new NIN")
    if activation not in (None, "polu") or (polu and not activation):
        raise PoluError("a network's own activations can be replaced only by --activation polu")
    polu |= {"variant": hints.variant} if hints.variant else {}
    return polu | {"keep_answers": keep_answers} if activation else None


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
