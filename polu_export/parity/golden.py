"""Golden data: synthetic inputs, the logits that they should give, and how closely."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polu_export.errors import PoluError, explained
from polu_export.package.manifest import GOLDEN, INT8
from polu_export.package.read import Package
from polu_export.package.results import Limits
from polu_export.parity.logits import logit_errors, measure_limits
from polu_export.runtime.files import open_runner
from polu_export.util.arrays import INPUT, OUTPUT, Floats, Runner

_INT8_OUTPUT = "logits_int8"


@dataclass(frozen=True)
class Golden:
    inputs: Floats
    logits: Floats
    limits: Limits


def make_golden(reference: Runner, inputs: Floats) -> Golden:
    logits = reference(inputs)
    return Golden(inputs, logits, measure_limits(reference, inputs, logits))


def int8_golden(path: Path, golden: Golden) -> Golden:
    """The int8 file's own logits.

    Another machine may round one code the other way, which draws the quantisation noise anew.
    So the limits are the size of that noise.
    """
    logits = open_runner(path)(golden.inputs)
    noise = logit_errors(logits, golden.logits)
    limits = Limits(
        golden.limits.bulk + 2 * float(np.median(noise)),
        golden.limits.tail + 3 * float(noise.max()),
    )
    return Golden(golden.inputs, logits, limits)


def save_golden(path: Path, golden: Golden, int8: Golden | None) -> None:
    arrays: dict[str, Any] = {INPUT: golden.inputs, OUTPUT: golden.logits}
    if int8:
        arrays[_INT8_OUTPUT] = int8.logits
    np.savez_compressed(path, **arrays)


def load_golden(package: Package, name: str) -> Golden:
    """What the file `name` was held to when it was exported."""
    path, contract = package.path(GOLDEN), package.manifest.contract
    with explained(f"{path} is damaged"), np.load(path, allow_pickle=False) as arrays:
        inputs, logits = arrays[INPUT], arrays[_INT8_OUTPUT if name == INT8 else OUTPUT]
        limits = package.manifest.parity.file(name).logits[0].limits
    fits = inputs.shape[1:] == contract.shape and logits.shape == (
        len(inputs),
        contract.class_count,
    )
    if not (fits and len(inputs) and limits):
        raise PoluError(f"{path} is damaged: it holds no inputs and logits that fit the model")
    return Golden(inputs, logits, limits)
