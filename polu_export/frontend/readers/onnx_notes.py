"""What an ONNX file says of itself in its metadata."""

from dataclasses import replace

import onnx

from polu_export.data.class_names import Classes, classes_from, parse_literal
from polu_export.errors import PoluError, explained, warn
from polu_export.frontend.facts import Facts
from polu_export.graph.protos import metadata

# ONNX's `Image.NominalPixelRange`: what black and white are given as.
_RANGES = {
    "nominalrange_0_255": (0, 255),
    "nominalrange_16_235": (16, 235),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
}
_NAME_KEYS = ("names", "labels", "label_names", "classes", "class_names", "id2label")


def as_noted(facts: Facts, model: onnx.ModelProto) -> Facts:
    """ONNX's image metadata is compared in any letter case, as its specification says."""
    notes = {key.lower(): value for key, value in metadata(model).items()}
    if pixel_format := notes.get("image.bitmappixelformat"):
        facts = replace(facts, bgr=pixel_format.lower().startswith("bgr"))
    ends = _RANGES.get(notes.get("image.nominalpixelrange", "").lower())
    if ends and not facts.unit_range:
        black, white = ends
        mean, std = (-black / (white - black) + 0.0,), (1 / (white - black),)
        facts = replace(facts, unit_range=True, mean=mean, std=std)
    key = next((key for key in _NAME_KEYS if key in notes), None)
    return replace(facts, classes=(key and _classes(key, notes[key])) or None)


def _classes(key: str, text: str) -> Classes | None:
    origin = f"the file's metadata {key!r}"
    try:
        with explained(f"cannot read {origin}"):
            listed = parse_literal(text) if text.lstrip()[:1] in "[{" else text.split(",")
        return replace(classes_from(listed, origin), required=False)
    except PoluError as error:
        warn(f"The classes have no names, unless you pass --classes: {error}.")
        return None
