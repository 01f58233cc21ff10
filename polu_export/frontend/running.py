"""Running a source as the user gave it, and what that shows of its contract."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from torch import nn

from polu_export.data.synthetic import synthetic_inputs
from polu_export.errors import PoluError, explained, warn
from polu_export.frontend.outputs import meaning
from polu_export.frontend.source import Source
from polu_export.graph.quantized import is_quantized
from polu_export.package.contract import Contract, Task, Values
from polu_export.runtime.backends import CPU, Backend, require_cpu
from polu_export.runtime.backends.module import Module
from polu_export.runtime.backends.onnx import Level, Session
from polu_export.runtime.engine import AnyBatch, Engine
from polu_export.util.arrays import INPUT, OUTPUT, Floats


def source_engine(
    source: Source, threads: int | None = None, provider: str = CPU, level: Level = "none"
) -> Engine:
    """Takes any batch size, even if the network does not."""
    network = source.network

    def load(count: int) -> Backend:
        if not isinstance(network, nn.Module):
            # Only its optimiser runs a quantised graph in integers, as its owner does.
            own = "all" if _is_quantized(source) else level
            session = Session(network.SerializeToString(), count, provider, own, once=True)
            return AnyBatch(session, source.batch)
        require_cpu(provider, "a torch network")
        module = Module(network)
        return AnyBatch(lambda x: module.run({INPUT: x}, [OUTPUT])[OUTPUT], source.batch)

    return Engine(load, threads, chunk=16, own_threads=True)


def contract_of(source: Source, run: Engine, graph: Callable[[], ir.Graph]) -> Contract:
    """`graph` is asked for only if the outputs alone leave their meaning open."""
    assert source.shape
    values: Values
    if source.architecture:
        shape: tuple[int, ...] = (len(source.architecture.classes),)
        values, independent = "logits", False
        trial = (source.shape[0], 16, 16) if source.any_size else source.shape
        if (found := run(synthetic_inputs(trial)[:1]).shape[1:]) != shape:
            raise PoluError(f"the network has {shape[0]} class names, but gives {list(found)}")
    else:
        outputs = _trial_outputs(source, run)
        shape, values, independent = outputs.shape[1:], source.values or "logits", False
        if len(shape) == 1 and source.values is None and source.task != "features":
            values, independent = meaning(outputs, graph)
    task: Task = source.task or ("multi-label" if independent else "classes")
    if len(shape) > 1:
        task = "features"
    elif shape == (1,) and task != "features":
        task = "binary"
    if (
        source.task == "multi-label"
        and source.values is None
        and values != "logits"
        and not independent
    ):
        raise PoluError("the network ends in a softmax, so it has no --multi-label probabilities")
    classes = source.classes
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
        shape=source.shape,
        unit_range=source.unit_range,
        mean=source.mean,
        std=source.std,
        bgr=bool(source.bgr),
        transform=source.transform,
        output_shape=shape,
        task=task,
        values=values,
        classes=names,
        class_ids=classes.ids if classes else None,
    )


def _trial_outputs(source: Source, run: Engine) -> Floats:
    assert source.shape
    x = synthetic_inputs(source.shape)[:2]
    with explained(f"the network does not run on an input of {list(source.shape)}"):
        # Dropout, or a batch norm in training mode, answers the first input differently each time.
        # A quantised graph may take its scales from the whole batch, and so is given the same one.
        outputs, again = run(x), run(x if _is_quantized(source) else x[[0, 0]])
    if not np.allclose(outputs[0], again[0], rtol=1e-4, atol=1e-5, equal_nan=True):
        raise PoluError("the network gives different answers to one input: save it after .eval()")
    return outputs


def _is_quantized(source: Source) -> bool:
    return not isinstance(source.network, nn.Module) and is_quantized(source.network.graph.node)
