"""The list of layers that each of our ONNX files carries in its metadata.

A layer is a value of `model.onnx`. A faster file may hold the same value under the same name,
channels last under the name plus `NHWC`, as 8-bit codes, or not at all.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from polu_export.util.arrays import Array

LAYERS_KEY = "polu.layers"
VARIANT_KEY = "polu.variant"
NHWC = "@nhwc"
HALF_STEP = 2.0**-11  # one rounding of float16


class Layer(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    activation: bool = False
    weighted: bool = False
    # In an int8 file: the value that holds the codes, which mean (code - offset) * scale.
    codes: str | None = None
    scale: tuple[float, ...] = ()
    offset: tuple[float, ...] = ()
    # In a lossy file: whether more than the rounding of the output sets this layer apart.
    lossy: bool = False
    step: float = 0  # in a file of floats that are coarser than float32, their rounding


class Noise(NamedTuple):
    """What an integer file's rounding steps can add to the values of its float graph."""

    graph: Any  # an `onnx.ModelProto`
    deviations: Mapping[str, Array]  # each broadcasts against its value


def encode_layers(layers: list[Layer]) -> str:
    return msgspec.json.encode(layers).decode()


def decode_layers(text: str) -> list[Layer]:
    return msgspec.json.decode(text, type=list[Layer])
