"""Running a source as the user gave it."""

from collections.abc import Mapping

import numpy as np
from torch import nn

from polu_export.data.synthetic import synthetic_inputs
from polu_export.errors import PoluError, explained
from polu_export.frontend.source import Source
from polu_export.package.manifest import Contract
from polu_export.parity.layers import LayerReference
from polu_export.runtime.engine import Engine
from polu_export.runtime.session import bare_runner
from polu_export.runtime.torch_files import torch_runner
from polu_export.util.arrays import OUTPUT, Floats, Runner
from polu_export.util.quiet import quiet


def source_runner(source: Source, threads: int | None = None) -> Runner:
    """Takes any batch size, even if the network does not."""
    network, batch = source.network, source.batch
    if isinstance(network, nn.Module):
        run = torch_runner(network, batch, threads)
    else:
        run = (bare_runner if batch else Engine)(network.SerializeToString(), threads, level="none")
    if batch is None:
        return run
    layers = in_batches(lambda x, _: {OUTPUT: run(x)}, batch)
    return lambda x: layers(x, {})[OUTPUT]


def contract_of(source: Source, run: Runner) -> Contract:
    """Runs the network, to count its classes and to refuse what is no classifier."""
    assert source.shape
    x = synthetic_inputs(source.shape)[:2]
    with quiet(), explained(f"the network does not run on an input of {list(source.shape)}"):
        # Dropout, or a batch norm in training mode, answers the first input differently each time.
        logits, again = run(x), run(x[[0, 0]])
    if logits.ndim != 2 or len(logits) != len(x):
        raise PoluError(f"the network gives {list(logits.shape)}, but logits are [batch, classes]")
    if not np.allclose(logits[0], again[0], rtol=1e-4, atol=1e-5, equal_nan=True):
        raise PoluError("the network gives different answers to one input: save it after .eval()")
    return Contract(
        shape=source.shape,
        unit_range=source.unit_range,
        class_count=logits.shape[1],
        classes=source.classes,
    )


def in_batches(layers: LayerReference, size: int) -> LayerReference:
    """Feed a network of fixed batch size, repeating inputs to fill its last batch."""

    def fill(values: Floats, start: int) -> Floats:
        return np.resize(values[start : start + size], (size, *values.shape[1:]))

    def run(x: Floats, given: Mapping[str, Floats]) -> dict[str, Floats]:
        parts = [
            layers(fill(x, start), {name: fill(value, start) for name, value in given.items()})
            for start in range(0, len(x), size)
        ]
        return {name: np.concatenate([part[name] for part in parts])[: len(x)] for name in parts[0]}

    return run
