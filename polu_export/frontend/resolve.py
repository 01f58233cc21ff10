"""Settling a source's contract between what it says of itself and what the user says."""

import math
from dataclasses import replace

import numpy as np
from msgspec.structs import replace as replace_fields

from polu_export.data.class_names import read_classes, renamed
from polu_export.data.transform import Transform
from polu_export.errors import ConflictError, PoluError
from polu_export.frontend.facts import Facts, is_image
from polu_export.frontend.hints import Hints
from polu_export.frontend.networks import Network
from polu_export.frontend.readers.dispatch import read_source
from polu_export.frontend.source import MAX_INPUT_VALUES, Model, Source


def open_source(model: Model, hints: Hints) -> Source:
    return adapt(settle(read_source(model, hints), hints))


def settle(source: Source, hints: Hints) -> Source:
    """The network stays as it is."""
    network, own = source.network, source.facts
    facts = replace(own, shape=_shape(network, own, hints.input_shape))
    facts = _with_colours(network, _with_scale(network, facts, hints), hints.bgr)
    classes = own.classes
    if hints.classes is not None:
        classes = renamed(own.classes, read_classes(hints.classes))
    task = "multi-label" if hints.multi_label else own.task
    if hints.regression:
        if hints.multi_label or hints.classes is not None:
            raise PoluError("with --regression there are no classes or labels")
        task, classes = "features", None
    key = own.output_key if hints.output_key is None else str(hints.output_key)
    transform = _transform(facts, hints)
    facts = replace(facts, transform=transform, classes=classes, task=task, output_key=key)
    fields = ("shape", "transform", "classes", "task", "bgr")
    overridden = tuple(f for f in fields if getattr(own, f) not in (None, getattr(facts, f)))
    how = {"weights": hints.weights, "variant": hints.variant, "output_key": key}
    return Source(network, facts, replace_fields(source.origin, overridden=overridden, **how))


def adapt(source: Source) -> Source:
    """The network with its preprocessing in front and one output behind."""
    network, is_real = source.network.adapted(source.facts)
    swaps = network.swaps or network.needs_swap(source.facts)
    source = replace(source, network=replace(network, standardizes=True, swaps=swaps))
    return source if is_real else source.knowing(task="features")  # such as a class's index


def _shape(network: Network, own: Facts, asked: tuple[int, ...] | None) -> tuple[int, ...]:
    shape = own.shape if asked is None else network.takes(asked)
    if not shape:
        raise PoluError("the file does not give its input's shape: pass --input-shape, as 3,32,32")
    if min(shape) < 1 or math.prod(shape) > MAX_INPUT_VALUES:
        raise PoluError(f"the input shape {list(shape)} must hold 1 to {MAX_INPUT_VALUES} values")
    if own.shape not in (None, shape) and not network.any_size:
        raise ConflictError(f"the network takes {list(own.shape or ())}, not {list(shape)}")
    return shape


def _with_scale(network: Network, facts: Facts, hints: Hints) -> Facts:
    assert facts.shape
    if hints.mean is None and hints.std is None:
        return facts
    mean, std = hints.mean or (0.0,), hints.std or (1.0,)
    if {len(mean), len(std)} - {1, facts.shape[0]}:
        raise PoluError(f"--mean and --std take one value or {facts.shape[0]}, one per channel")
    if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        raise PoluError("--mean must be finite and --std above 0")
    if len(facts.shape) == 3 and not _is_for_pixels(mean, std):
        raise PoluError("--mean and --std are for pixels in 0 to 1: divide them by 255")
    if not facts.unit_range:
        return replace(facts, unit_range=True, mean=mean, std=std)
    if is_same_scale(mean, std, facts.mean, facts.std):
        return facts
    if network.standardizes and is_same_scale(mean, std, (0.0,), (1.0,)):
        return facts  # It does take 0 to 1.
    known = f" (mean {list(facts.mean)}, std {list(facts.std or ())})" if facts.mean else ""
    raise ConflictError(f"the network has its own preprocessing{known}: drop --mean and --std")


def _is_for_pixels(mean: tuple[float, ...], std: tuple[float, ...]) -> bool:
    """Pixels in 0 to 1 deviate by at most a half, and some recipes round that up to 1 or 2."""
    return max(mean) <= 1 and max(std) <= 2


def _with_colours(network: Network, facts: Facts, bgr: bool | None) -> Facts:
    assert facts.shape
    if not (facts.shape[0] == 3 and is_image(facts.shape)):
        if bgr:
            raise PoluError(f"the network takes {list(facts.shape)}, which has no BGR order")
        return replace(facts, bgr=None)
    if bgr is None or bgr == facts.bgr:
        return facts
    if network.swaps or (bgr and network.architecture):
        raise ConflictError("the network already takes RGB: drop --bgr or --no-bgr")
    return replace(facts, bgr=bgr)


def is_same_scale(*scales: tuple[float, ...] | None) -> bool:
    """Whether one mean and deviation equal another, where one value stands for every channel."""
    pairs = zip(scales[:2], scales[2:], strict=True)
    return all(a and b and np.allclose(a, b, rtol=1e-5, atol=1e-7) for a, b in pairs)


def _transform(own: Facts, hints: Hints) -> Transform | None:
    shape = own.shape
    assert shape
    mean, std = own.mean or (0.0,), own.std or (1.0,)
    in_pixels = own.unit_range and len(mean + std) == 2 and _is_for_pixels(mean, std)
    if not is_image(shape, in_pixels):
        if hints.resize or hints.interpolation or hints.stretch or hints.antialias is not None:
            raise PoluError(f"the network takes {list(shape)}, which is no picture to resize")
        return None
    crop = (shape[-2], shape[-1])
    known = own.transform or Transform.of(crop)
    # At another size, the crop keeps its share of the picture.
    side = hints.resize or min(known.resize) * min(crop) // min(known.crop)
    stretch = hints.stretch or (known.stretch and not hints.resize)
    interpolation = hints.interpolation or known.interpolation
    antialias = known.antialias if hints.antialias is None else hints.antialias
    found = Transform.of(crop, side, stretch, interpolation, known.round_down, antialias)
    same_size = (crop, side) == (known.crop, min(known.resize))
    return replace_fields(found, resize=known.resize) if same_size else found
