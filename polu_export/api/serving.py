"""Which file of a new package to serve."""

import os
from contextlib import suppress
from functools import partial

import numpy as np

from polu_export.data.synthetic import synthetic_inputs
from polu_export.errors import PoluError
from polu_export.package.artifacts import FAST, ONNX, PLAIN, find
from polu_export.package.manifest import Manifest
from polu_export.package.read import open_package
from polu_export.runtime.engine import open_engine
from polu_export.runtime.timing import interleave

_SECONDS, _ROUNDS = 0.1, 3
_NOISE = 1.1  # A file must be this much faster to count as faster.


def time_files(folder: str | os.PathLike[str]) -> dict[str, float]:
    """Milliseconds for one picture on one thread, of each file that this machine can run."""
    package = open_package(folder)
    contract, times = package.manifest.contract, {}
    x = contract.encode(synthetic_inputs(contract.shape)[:1])
    for artifact in package.manifest.artifacts:  # One at a time, since a model may be large.
        with suppress(PoluError), open_engine(artifact, package.read(artifact.name), 1) as engine:
            found = interleave({"": partial(engine, x)}, _SECONDS, _ROUNDS)[""]
            times[artifact.name] = 1000 * float(np.median(found))
    return times


def advice(manifest: Manifest, times: dict[str, float]) -> str:
    """The fastest file, where an exact one wins a near tie, and the flags that could do better."""
    timed = [a for a in manifest.artifacts if a.name in times and a is not PLAIN]
    held = timed or [a for a in manifest.artifacts if a is not PLAIN]
    best = min(held, key=lambda a: times.get(a.name, 0) * _NOISE ** ((a is not FAST) + a.lossy))
    text = f"Serve {best.name}" + f" (--file {best.key})" * (best is not FAST and len(held) > 1)
    portable = [a for a in held if a.format is ONNX]
    if best.system and portable:
        text += f", or on onnxruntime {min(portable, key=lambda a: times.get(a.name, 0)).name}"
    missing = {
        "native": "--native is usually faster",
        "int8": "--int8 --data PATH is smaller and usually faster",
    }
    more = [tip for key, tip in missing.items() if not find(key, manifest.artifacts)]
    return f"{text}." + f" Exporting with {', and with '.join(more)}." * bool(more)
