"""What files are held to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from polu_export.graph.protos import cut, needed_nodes
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.engine import Engine
from polu_export.util.arrays import Floats

# From the input and a file's layers, to the wanted layers as each should follow from the others.
LayerReference = Callable[[Floats, Mapping[str, Floats], Sequence[str]], list[Floats]]


@dataclass(frozen=True)
class SourceGraph:
    """The reference's own operators, before any was folded into another, to see how they round."""

    load: Callable[[], onnx.ModelProto]
    names: Mapping[str, str] | None = None  # its own for our layers


@dataclass(frozen=True)
class Reference:
    """It takes floats with channels first, whatever the files take."""

    name: str
    run: Engine
    layers: LayerReference | None
    graph: SourceGraph | None = None
    batch: int | None = None  # set if `layers` takes only this many inputs
    quantized: bool = False  # whether it rounds its own values to bytes
    largest_layer: int = 0  # in values, for one input
    # Its name for each layer of a package that it has, if the package has names of its own.
    names: Mapping[str, str] | None = None


def graph_reference(
    model: onnx.ModelProto, names: Mapping[str, str] | None = None, weights: str | None = None
) -> LayerReference:
    """An ONNX graph, unoptimised. `names` gives its own names for our layers."""

    def layers(x: Floats, given: Mapping[str, Floats], wanted: Sequence[str]) -> list[Floats]:
        own = {name: names[name] if names else name for name in (*given, *wanted)}
        outputs = [own[name] for name in wanted]
        read = {
            n
            for node in needed_nodes(model.graph, outputs, {own[n] for n in given})
            for n in node.input
        }
        fed = {own[name]: np.ascontiguousarray(given[name]) for name in given if own[name] in read}
        content, inputs = cut(model, outputs, {model.graph.input[0].name: x} | fed)
        found = Session(content, level="none", once=True, weights=weights).run(
            inputs, list(dict.fromkeys(outputs))
        )
        return [found[name] for name in outputs]

    return layers


def renamed(layers: LayerReference, names: Mapping[str, str] | None) -> LayerReference:
    if names is None:
        return layers
    return lambda x, given, wanted: layers(
        x, {names[n]: given[n] for n in given if n in names}, [names[n] for n in wanted]
    )
