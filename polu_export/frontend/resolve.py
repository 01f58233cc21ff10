"""Settling a source's contract between what it says of itself and what the user says."""

import math
from dataclasses import replace

import numpy as np
from msgspec.structs import replace as replace_fields
from torch import nn

from polu_export.data.class_names import read_classes, renamed
from polu_export.data.transform import Transform
from polu_export.errors import ConflictError, PoluError
from polu_export.frontend import onnx_ends, torch_ends
from polu_export.frontend.hints import Hints
from polu_export.frontend.load import read_source
from polu_export.frontend.source import MAX_INPUT_VALUES, Model, Source, is_image


def open_source(model: Model, hints: Hints) -> Source:
    return adapt(settle(read_source(model, hints), hints))


def settle(own: Source, hints: Hints) -> Source:
    """Nothing but the description changes."""
    shape = _shape(own, hints.input_shape)
    source = _with_colours(_with_scale(replace(own, shape=shape), hints), hints.bgr)
    classes = own.classes
    if hints.classes is not None:
        classes = renamed(own.classes, read_classes(hints.classes))
    task = "multi-label" if hints.multi_label else own.task
    if hints.regression:
        if hints.multi_label or hints.classes is not None:
            raise PoluError("with --regression there are no classes or labels")
        task, classes = "features", None
    source = replace(source, transform=_transform(source, hints), classes=classes, task=task)
    fields = ("shape", "transform", "classes", "task", "bgr")
    overridden = [f for f in fields if getattr(own, f) not in (None, getattr(source, f))]
    key = own.output_key if hints.output_key is None else str(hints.output_key)
    origin = replace_fields(
        own.origin,
        weights=hints.weights,
        variant=hints.variant,
        output_key=key,
        overridden=tuple(overridden),
    )
    return replace(source, output_key=key, origin=origin)


def adapt(source: Source) -> Source:
    """The network with its preprocessing in front and one output behind."""
    network = source.network
    if isinstance(network, nn.Module):
        network = torch_ends.adapt(network, source)
    elif not onnx_ends.adapt(network, source):  # It gives whole numbers, such as a class's index.
        source = replace(source, task="features")
    swaps = source.swaps or source.needs_swap
    return replace(source, network=network, standardizes=True, swaps=swaps)


def _shape(own: Source, asked: tuple[int, ...] | None) -> tuple[int, ...]:
    shape = own.shape if asked is None else asked
    if not isinstance(own.network, nn.Module) and asked and onnx_ends.is_channels_last(asked):
        shape = (asked[2], *asked[:2])  # The file has been turned to channels first.
    if not shape:
        raise PoluError("the file does not give its input's shape: pass --input-shape, as 3,32,32")
    if min(shape) < 1 or math.prod(shape) > MAX_INPUT_VALUES:
        raise PoluError(f"the input shape {list(shape)} must hold 1 to {MAX_INPUT_VALUES} values")
    if own.shape not in (None, shape) and not own.any_size:
        raise ConflictError(f"the network takes {list(own.shape or ())}, not {list(shape)}")
    return shape


def _with_scale(source: Source, hints: Hints) -> Source:
    assert source.shape
    if hints.mean is None and hints.std is None:
        return source
    mean, std = hints.mean or (0.0,), hints.std or (1.0,)
    if {len(mean), len(std)} - {1, source.shape[0]}:
        raise PoluError(f"--mean and --std take one value or {source.shape[0]}, one per channel")
    if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        raise PoluError("--mean must be finite and --std above 0")
    if len(source.shape) == 3 and not _is_for_pixels(mean, std):
        raise PoluError("--mean and --std are for pixels in 0 to 1: divide them by 255")
    if not source.unit_range:
        return replace(source, unit_range=True, mean=mean, std=std)
    if is_same_scale(mean, std, source.mean, source.std):
        return source
    if source.standardizes and is_same_scale(mean, std, (0.0,), (1.0,)):
        return source  # It does take 0 to 1.
    known = f" (mean {list(source.mean)}, std {list(source.std or ())})" if source.mean else ""
    raise ConflictError(f"the network has its own preprocessing{known}: drop --mean and --std")


def _is_for_pixels(mean: tuple[float, ...], std: tuple[float, ...]) -> bool:
    """Pixels in 0 to 1 deviate by at most a half, and some recipes round that up to 1 or 2."""
    return max(mean) <= 1 and max(std) <= 2


def _with_colours(source: Source, bgr: bool | None) -> Source:
    assert source.shape
    if not (source.shape[0] == 3 and is_image(source.shape)):
        if bgr:
            raise PoluError(f"the network takes {list(source.shape)}, which has no BGR order")
        return replace(source, bgr=None)
    if bgr is None or bgr == source.bgr:
        return source
    if source.swaps or (bgr and source.architecture):
        raise ConflictError("the network already takes RGB: drop --bgr or --no-bgr")
    return replace(source, bgr=bgr)


def is_same_scale(*scales: tuple[float, ...] | None) -> bool:
    """Whether one mean and deviation equal another, where one value stands for every channel."""
    pairs = zip(scales[:2], scales[2:], strict=True)
    return all(a and b and np.allclose(a, b, rtol=1e-5, atol=1e-7) for a, b in pairs)


def _transform(own: Source, hints: Hints) -> Transform | None:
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
