"""A source's contract: what is known of it, and what running it shows."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from polu_export.data.synthetic import synthetic_inputs
from polu_export.errors import PoluError, explained, warn
from polu_export.frontend.outputs import meaning
from polu_export.frontend.source import Source
from polu_export.package.artifacts import Input
from polu_export.package.contract import Contract, Task, Values
from polu_export.runtime.engine import Engine
from polu_export.util.arrays import Floats


def contract_of(
    source: Source,
    run: Engine,
    graph: Callable[[], ir.Graph],
    form: Input = "float32",
    dynamic_size: bool = False,
) -> Contract:
    """`graph` is asked for only if the outputs alone leave their meaning open."""
    network, facts = source.network, source.facts
    assert facts.shape
    values: Values
    if network.architecture:
        shape: tuple[int, ...] = (len(network.architecture.classes),)
        values, independent = "logits", False
        trial = (facts.shape[0], 16, 16) if network.any_size else facts.shape
        if (found := run(synthetic_inputs(trial)[:1]).shape[1:]) != shape:
            raise PoluError(f"the network has {shape[0]} class names, but gives {list(found)}")
    else:
        outputs = _trial_outputs(facts.shape, run, network.quantized)
        shape, values, independent = outputs.shape[1:], facts.values or "logits", False
        if len(shape) == 1 and facts.values is None and facts.task != "features":
            values, independent = meaning(outputs, graph)
    task: Task = facts.task or ("multi-label" if independent else "classes")
    if len(shape) > 1:
        task = "features"
    elif shape == (1,) and task != "features":
        task = "binary"
    softmax = facts.values is None and values != "logits" and not independent
    if softmax and facts.task == "multi-label":
        raise PoluError("the network ends in a softmax, so it has no --multi-label probabilities")
    classes = facts.classes
    counts = () if task == "features" else (1, 2) if task == "binary" else shape
    if classes and not classes.required and len(classes.names) not in counts:
        warn(
            f"The file's {len(classes.names)} class names do not fit its output, and are left out."
        )
        classes = None
    names = classes.names if classes else None
    if task == "binary" and names and len(names) == 1:
        names = (f"not {names[0]}", names[0])
    return Contract(
        dtype="uint8" if form == "picture" else form,
        resizes=form == "picture",
        dynamic_size=dynamic_size,
        shape=facts.shape,
        unit_range=facts.unit_range,
        mean=facts.mean,
        std=facts.std,
        bgr=bool(facts.bgr),
        transform=facts.transform,
        output_shape=shape,
        task=task,
        values=values,
        classes=names,
        class_ids=classes.ids if classes else None,
    )


def _trial_outputs(shape: tuple[int, ...], run: Engine, quantized: bool) -> Floats:
    x = synthetic_inputs(shape)[:2]
    with explained(f"the network does not run on an input of {list(shape)}"):
        # Dropout, or a batch norm in training mode, answers the first input differently each time.
        # A quantised graph may take its scales from the whole batch, and so is given the same one.
        outputs, again = run(x), run(x if quantized else x[[0, 0]])
    if not np.allclose(outputs[0], again[0], rtol=1e-4, atol=1e-5, equal_nan=True):
        raise PoluError("the network gives different answers to one input: save it after .eval()")
    return outputs
