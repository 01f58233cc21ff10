"""The int8 model that stays within the accuracy budget."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from polu_export.compiler.fast import SHARED, make_fast
from polu_export.compiler.int8.calibrate import calibrate
from polu_export.compiler.int8.operators import linear_weights
from polu_export.compiler.int8.parameters import Range
from polu_export.compiler.int8.rebuild import build_int8
from polu_export.data.open import Dataset, open_dataset
from polu_export.errors import MismatchError, PoluError, explained
from polu_export.graph.rules import transformed
from polu_export.graph.tools import serialize
from polu_export.package.manifest import Contract, Int8Result
from polu_export.runtime.engine import Engine
from polu_export.runtime.evaluate import run_dataset, top_classes
from polu_export.util.arrays import Array, Floats
from polu_export.util.progress import progress

MIN_CALIBRATION, MAX_CALIBRATION = 100, 256
MIN_HELD_OUT, MAX_HELD_OUT = 400, 10_000  # At 400, the default budget is two images.
_SENSITIVITY_IMAGES = 32


@dataclass(frozen=True)
class Int8Data:
    calibration: Dataset
    held_out: Dataset
    max_drop: float


def divide_data(source: str | os.PathLike[str] | None, max_drop: float) -> Int8Data:
    """Calibrate on the training split and judge on the test split, or on disjoint parts of one."""
    if source is None:
        raise PoluError("--int8 needs real images to calibrate on and be judged by: pass --data")
    if not 0 <= max_drop <= 100:
        raise PoluError(f"--max-drop must be 0 to 100 points, not {max_drop}")
    train = open_dataset(source, "train", or_other=True)
    test = open_dataset(source, "test", or_other=True)
    if train.split == test.split:
        train, test = test.divide(int(np.clip(len(test) // 5, MIN_CALIBRATION, MAX_CALIBRATION)))
    if len(train) < MIN_CALIBRATION or len(test) < MIN_HELD_OUT:
        raise PoluError(
            f"too few images for --int8: it needs {MIN_CALIBRATION} to calibrate on and "
            f"{MIN_HELD_OUT} more to be judged by, and {source} gives {len(train)} and {len(test)}"
        )
    return Int8Data(train.sample(MAX_CALIBRATION), test.sample(MAX_HELD_OUT), max_drop)


def prepare(
    model: ir.Model, batches: Iterable[Floats]
) -> tuple[ir.Model, dict[str, Range], list[str]]:
    """The graph to quantise, its ranges on `batches`, and the layers that can be int8."""
    model = transformed(model, SHARED)
    layers = [str(node.outputs[0].name) for node in model.graph if linear_weights(node)]
    if not layers:
        raise PoluError("the network has no convolution or hidden dense layer to quantise")
    with progress("Calibrating"), explained("cannot calibrate"):
        return model, calibrate(model, batches), layers


def quantize_within(
    model: ir.Model, data: Int8Data, contract: Contract
) -> tuple[ir.Model, Int8Result]:
    """Quantise everything. Past the budget, keep up to half of the layers in float."""
    held_out, labels = data.held_out, None
    if held_out.labels is not None:
        labels = held_out.labels_for(contract.classes, contract.class_count)

    def answers(candidate: ir.Model, label: str) -> Array:
        return top_classes(Engine(serialize(candidate)), held_out, contract, label)[:, 0]

    def top1(classes: Array) -> float | None:
        return None if labels is None else float(100 * np.mean(classes == labels))

    batch = max(1, 2**15 // math.prod(contract.shape))  # Every layer of a batch is held at once.
    prepared, ranges, layers = prepare(model, contract.batches(data.calibration, batch))
    expected = answers(make_fast(model), "Running the float model")
    half = len(layers) // 2
    results = []
    for kept in sorted({0, half, *(2**i for i in range(half.bit_length()))}):
        if kept == 1:
            layers = _by_sensitivity(prepared, ranges, layers, data.calibration, contract)
        with explained("cannot quantise the network"):
            candidate = build_int8(prepared, ranges, layers[kept:])
        actual = answers(candidate, "Running the int8 model")
        agreement = float(100 * np.mean(actual == expected))
        result = Int8Result(
            len(actual),
            agreement,
            top1(expected),
            top1(actual),
            data.max_drop,
            tuple(layers[:kept]),
        )
        if result.drop <= data.max_drop:
            return candidate, result
        results.append(result)
    best = min(results, key=lambda result: result.drop)
    raise MismatchError(
        f"int8 loses {best.drop:.2f} points at best, past --max-drop {data.max_drop:g}, "
        f"so nothing was written: {best.describe()}"
    )


def _by_sensitivity(
    model: ir.Model, ranges: dict[str, Range], layers: list[str], data: Dataset, contract: Contract
) -> list[str]:
    """The layers, first the one that alone in int8 moves the logits most."""
    images = data.sample(_SENSITIVITY_IMAGES)

    def logits(chosen: list[str]) -> Array:
        engine = Engine(serialize(build_int8(model, ranges, chosen)))
        return run_dataset(engine, images, contract, "Ranking layers")

    expected = logits([])
    return sorted(layers, key=lambda name: -float(np.square(logits([name]) - expected).mean()))
