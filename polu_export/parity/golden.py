"""Golden data: synthetic inputs, the outputs that they should give, and how closely."""

import io
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polu_export.data.synthetic import synthetic_inputs
from polu_export.errors import PoluError, explained
from polu_export.package.artifacts import Artifact
from polu_export.package.contract import CONTRACT_KEY, Contract
from polu_export.package.manifest import GOLDEN
from polu_export.package.read import Package
from polu_export.package.results import Limits
from polu_export.parity.fingerprints import Fingerprints
from polu_export.parity.logits import MARGIN, logit_errors, measure_limits
from polu_export.parity.reference import Reference
from polu_export.util.arrays import INPUT, OUTPUT, Floats, Runner

MAIN = "golden"  # The other sets are named by their size, as "golden 64x96".
_FINGERPRINT = "fingerprint:"
_OTHER_SIZE_INPUTS = 6


@dataclass(frozen=True)
class Golden:
    inputs: Floats
    logits: Floats
    limits: Limits


Goldens = dict[str, Golden]


@dataclass(frozen=True)
class Record:
    """`golden.npz`: the golden data of each file by its key, and what else vouches for them."""

    goldens: dict[str, Goldens] = field(default_factory=dict)
    fingerprints: Fingerprints = field(default_factory=dict)
    contract: Contract | None = None


def make_golden(reference: Reference, inputs: Floats) -> Golden:
    logits = reference.run(inputs)
    return Golden(
        inputs, logits, measure_limits(reference.run, inputs, logits, reference.quantized)
    )


def make_goldens(reference: Reference, contract: Contract) -> Goldens:
    goldens = {MAIN: make_golden(reference, synthetic_inputs(contract.shape))}
    if not contract.dynamic_size:
        return goldens
    channels, height, width = contract.shape
    # Some networks take only multiples of their stride.
    for size in ((height + 32, width + 64), (height + 5, width + 3), (height // 2, width // 2)):
        with suppress(Exception):
            inputs = synthetic_inputs((channels, *size))[:_OTHER_SIZE_INPUTS]
            goldens[f"{MAIN} {size[0]}x{size[1]}"] = make_golden(reference, inputs)
    if len(goldens) == 1:
        raise PoluError("the network takes only one size of picture: drop --dynamic-size")
    return goldens


def own_golden(run: Runner, golden: Golden, contract: Contract) -> Golden:
    """A lossy file's own outputs.

    Another machine may round one value the other way, which draws the quantisation noise anew.
    So the limits are the size of that noise.
    """
    logits = run(contract.encode(golden.inputs))
    noise = logit_errors(logits, golden.logits)
    limits = Limits(
        golden.limits.median + 2 * float(np.median(noise)),
        golden.limits.largest + 3 * float(noise.max()),
    )
    return Golden(golden.inputs, logits, limits)


def within_share(golden: Golden, share: float) -> Golden:
    """The source's outputs, which a file may miss by this share of their largest one, typically."""
    sizes = logit_errors(golden.logits, np.zeros_like(golden.logits))
    limits = Limits(share * float(np.median(sizes)), MARGIN * share * float(sizes.max()))
    return Golden(golden.inputs, golden.logits, limits)


def _names(label: str, artifact: Artifact | None) -> tuple[str, str]:
    size = label.removeprefix(MAIN).replace(" ", "_")
    return (
        f"{INPUT}{size}",
        f"{OUTPUT}{size}{f'_{artifact.key}' if artifact and artifact.lossy else ''}",
    )


def dump_record(
    source: Goldens, files: dict[Artifact, Goldens], fingerprints: Fingerprints, contract: Contract
) -> bytes:
    arrays: dict[str, Any] = {_FINGERPRINT + name: found for name, found in fingerprints.items()}
    arrays[CONTRACT_KEY] = np.frombuffer(contract.to_json().encode(), np.uint8)
    for artifact, goldens in [(None, source), *files.items()]:
        for label, golden in goldens.items():
            values = contract.framed(contract.encode(golden.inputs)), golden.logits
            arrays.update(zip(_names(label, artifact), values, strict=True))
    np.savez_compressed(content := io.BytesIO(), **arrays)
    return content.getvalue()


def load_record(package: Package) -> Record:
    """What each file was held to when it was exported."""
    manifest, contract = package.manifest, package.manifest.contract
    content, damaged = io.BytesIO(package.read(GOLDEN)), f"{package.folder / GOLDEN} is damaged"
    goldens: dict[str, Goldens] = {}
    with explained(damaged), np.load(content, allow_pickle=False) as file:
        arrays = dict(file)
        for artifact in manifest.artifacts:
            found = goldens[artifact.key] = {}
            for result in manifest.parity.file(artifact.name).logits:
                if result.inputs.startswith(MAIN) and result.limits:
                    inputs, logits = (arrays[name] for name in _names(result.inputs, artifact))
                    inputs = contract.decode(contract.unframed(inputs))
                    found[result.inputs] = Golden(inputs, logits, result.limits)
            if not (MAIN in found and 0 < len(found[MAIN].inputs) == len(found[MAIN].logits)):
                raise PoluError(f"{damaged}: it holds no inputs and logits that fit the model")
        recorded = (
            Contract.from_json(arrays[CONTRACT_KEY].tobytes()) if manifest.version > 1 else None
        )
    prints = {
        n.removeprefix(_FINGERPRINT): v for n, v in arrays.items() if n.startswith(_FINGERPRINT)
    }
    return Record(goldens, prints, recorded)
