"""Judging the files that take whole pictures by what they make of some."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx

from polu_export.graph.protos import CROP, cut
from polu_export.package.contract import Contract
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.tracing import Traceable
from polu_export.util.arrays import INPUT, Array

# Relative to the size after resizing: each order of the two passes, and a picture that grows.
_PROPORTIONS = ((1.37, 1.83), (3.1, 1.21), (0.61, 0.43))


def graph_defect(model: onnx.ModelProto, contract: Contract, **session: Any) -> str | None:
    def preprocess(picture: Array) -> Array:
        content, inputs = cut(model, [CROP], {INPUT: picture[None]})
        return Session(content, once=True, **session)(inputs[INPUT]).squeeze(0)

    return _resizing_defect(preprocess, contract, 1)


def program_defect(program: Traceable, contract: Contract) -> str | None:
    if not program.description.classifies:
        return None
    if defect := _resizing_defect(program.preprocess, contract, 0):
        return defect
    picture = next(_pictures(contract))
    output = program(program.preprocess(picture)[None])
    expected = output if contract.task == "features" else contract.probabilities(output)
    if not np.allclose(program.classify(picture), expected[0], rtol=1e-6, atol=1e-7):
        return "polu_classify does not give the probabilities of its own output"
    return None


def _resizing_defect(
    preprocess: Callable[[Array], Array], contract: Contract, most: int
) -> str | None:
    for picture in _pictures(contract):
        expected = contract.from_pixels(contract.for_pictures().read(picture)[None])[0]
        error = np.abs(preprocess(picture).astype(np.float32) - expected).max()
        levels = error * (255 if contract.dtype == "float32" else 1)
        if not levels <= most:
            height, width, _ = picture.shape
            return f"it resizes a picture of {height}x{width} wrongly, by {levels:.3g} grey levels"
    return None


def _pictures(contract: Contract) -> Iterator[Array]:
    """Noise, in which any shift or wrong weight shows."""
    random, resize = np.random.default_rng(0), contract.for_pictures().resize
    for factors in _PROPORTIONS:
        size = np.ceil(np.multiply(resize, factors)).astype(int)
        yield random.integers(0, 256, (*size, 3), np.uint8)
