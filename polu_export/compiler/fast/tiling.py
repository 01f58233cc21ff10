"""Cutting an image into tiles and putting it together again, for the fast convolutions."""

from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.graph.tools import item_shape, literal, reshape
from polu_export.util.arrays import Array


def tiled(transform: Array, step: int, tiles: int, pad: int, size: int) -> Array:
    """[terms, tiles, size]: pads an axis, cuts it into overlapping tiles and transforms each."""
    terms, tile = transform.shape
    matrix = np.zeros((terms, tiles, tiles * step + tile + pad + size))
    for i in range(tiles):
        matrix[:, i, i * step : i * step + tile] = transform
    return matrix[:, :, pad : pad + size]


def crop(op: Any, pixels: ir.Value, covered: tuple[int, int], like: ir.Value) -> Any:
    """The image `like`, channels last, from the pixels of whole tiles, which may overhang it."""
    channels, *size = item_shape(like) or ()
    image = reshape(op, pixels, -1, *covered, channels)
    if list(covered) == size:
        return image
    return op.Slice(image, *(literal(op, bound, np.int64) for bound in ([0, 0], size, [1, 2])))
