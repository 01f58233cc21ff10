"""A source as an ONNX graph, and as the reference that every file is then held to."""

import math
from dataclasses import dataclass
from functools import cache, partial

from polu_export.errors import PoluError, explained
from polu_export.frontend.describe import contract_of
from polu_export.frontend.networks import Graph
from polu_export.frontend.passes import Canonical
from polu_export.frontend.source import Source
from polu_export.graph.operators import is_quantized
from polu_export.graph.tools import item_shape, known_sizes
from polu_export.package.artifacts import Input
from polu_export.package.contract import Contract
from polu_export.parity.reference import Reference


@dataclass(frozen=True)
class Traced:
    canonical: Canonical
    contract: Contract
    reference: Reference


def trace(source: Source, dynamic_size: bool = False, form: Input = "float32") -> Traced:
    if dynamic_size and len(shape := source.facts.shape or ()) != 3:
        raise PoluError(f"--dynamic-size is for pictures, not for {list(shape)}")
    run, graph = source.network.engine(), cache(partial(_graph_of, source, dynamic_size))
    contract = contract_of(source, run, lambda: graph().canonical.model.graph, form, dynamic_size)
    canonical, layers, plain, batch = graph()
    if dynamic_size and item_shape(canonical.model.graph.inputs[0]):
        raise PoluError("the network takes only one size of picture: drop --dynamic-size")
    quantized = is_quantized(canonical.model.graph)
    values = (value for node in canonical.model.graph for value in node.outputs)
    largest = max((math.prod(known_sizes(value)) for value in values), default=0)
    reference = Reference(source.network.name, run, layers, plain, batch, quantized, largest)
    return Traced(canonical, contract, reference)


def describe_source(source: Source) -> Contract:
    """Its contract, with no export unless that is needed to tell what the outputs mean."""
    with source.network.engine() as run:
        return contract_of(source, run, lambda: _graph_of(source, False).canonical.model.graph)


@explained("cannot export the network")
def _graph_of(source: Source, dynamic_size: bool) -> Graph:
    assert source.facts.shape
    return source.network.graph(source.facts.shape, dynamic_size)
