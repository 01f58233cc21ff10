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
    source = _with_scale(replace(own, shape=shape), hints)
    classes = own.classes
    if hints.classes is not None:
        classes = renamed(own.classes, read_classes(hints.classes))
    task = "multi-label" if hints.multi_label else own.task
    source = replace(source, transform=_transform(own, shape, hints), classes=classes, task=task)
    fields = ("shape", "transform", "classes", "task")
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
    if isinstance(source.network, nn.Module):
        return replace(source, network=torch_ends.adapt(source.network, source), standardizes=True)
    onnx_ends.adapt(source.network, source)
    return replace(source, standardizes=True)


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
    if len(source.shape) == 3 and max(mean) > 1:
        raise PoluError("--mean and --std are for pixels in 0 to 1: divide them by 255")
    if not source.unit_range:
        return replace(source, unit_range=True, mean=mean, std=std)
    if is_same_scale(mean, std, source.mean, source.std):
        return source
    if source.standardizes and is_same_scale(mean, std, (0.0,), (1.0,)):
        return source  # It does take 0 to 1.
    known = f" (mean {list(source.mean)}, std {list(source.std or ())})" if source.mean else ""
    raise ConflictError(f"the network has its own preprocessing{known}: drop --mean and --std")


def is_same_scale(*scales: tuple[float, ...] | None) -> bool:
    """Whether one mean and deviation equal another, where one value stands for every channel."""
    pairs = zip(scales[:2], scales[2:], strict=True)
    return all(a and b and np.allclose(a, b, rtol=1e-5, atol=1e-7) for a, b in pairs)


def _transform(own: Source, shape: tuple[int, ...], hints: Hints) -> Transform | None:
    if not is_image(shape):
        if hints.resize or hints.interpolation or hints.stretch:
            raise PoluError(f"the network takes {list(shape)}, which is no picture to resize")
        return None
    crop = (shape[1], shape[2])
    known = own.transform or Transform.of(crop)
    # At another size, the crop keeps its share of the picture.
    side = hints.resize or min(known.resize) * min(crop) // min(known.crop)
    stretch = hints.stretch or (known.stretch and not hints.resize)
    interpolation = hints.interpolation or known.interpolation
    if (crop, side) == (known.crop, min(known.resize)):
        return replace_fields(known, stretch=stretch, interpolation=interpolation)
    return Transform.of(crop, side, stretch, interpolation, known.round_down)
