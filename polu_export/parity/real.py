"""Real images, and what the reference gives for them."""

import math
from dataclasses import dataclass

from polu_export.data.dataset import Dataset
from polu_export.package.contract import Contract
from polu_export.parity.golden import Golden, make_golden
from polu_export.parity.reference import Reference
from polu_export.runtime.engine import AnyBatch, Engine
from polu_export.runtime.evaluate import run_dataset
from polu_export.util.arrays import Floats

_REAL_IMAGES, _REAL_OUTPUTS = 512, 2**25
_FEW_IMAGES, _REAL_VALUES = 32, _REAL_IMAGES * 3 * 64 * 64


@dataclass(frozen=True)
class RealImages:
    dataset: Dataset
    logits: Floats
    some: Golden  # a few of them, with the limits for all


def make_real(
    reference: Reference, dataset: Dataset, contract: Contract, few: bool = False
) -> RealImages:
    """The reference is given what the files are: grey levels too are rounded to their bytes.

    `few` large pictures hold as many values as many small ones, but cannot judge a lossy file.
    """
    most = max(_FEW_IMAGES, _REAL_VALUES // math.prod(contract.shape)) if few else _REAL_IMAGES
    room = 2 + _REAL_OUTPUTS // math.prod(contract.output_shape)
    dataset = dataset.sample(min(_REAL_IMAGES, most, room))
    backend = AnyBatch(lambda x: reference.run(contract.decode(x)), None)
    with Engine(lambda _: backend, chunk=16, own_threads=True) as engine:
        logits = run_dataset(engine, dataset, contract, "Running the reference")
    some = next(dataset.sample(32).batches(contract.for_pictures(), 32))
    floats = contract.decode(contract.from_pixels(some))
    return RealImages(dataset, logits, make_golden(reference, floats))
