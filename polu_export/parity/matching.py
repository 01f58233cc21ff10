"""Which layer of another tool's graph is which of ours."""

from collections.abc import Mapping

import numpy as np
import onnx

from polu_export.graph.layers import Layer
from polu_export.parity.exposed import ExposedGraph, Values
from polu_export.util.arrays import OUTPUT, Floats

_CLOSE = 0.05


def match_layers(
    ours: ExposedGraph, theirs: ExposedGraph, x: Floats, only_close: bool
) -> dict[str, str]:
    """Our name for each of their layers that has one.

    Two layers match if they have one shape and as many weighted layers before them. Among several,
    the closest values win. With `only_close`, layers without weights must also be much the same.
    """
    values = ours.read(x, ours.held), theirs.read(x, theirs.held)
    places = _places(ours, values[0]), _places(theirs, values[1])
    pairs = sorted(
        (_distance(values[0][one], values[1][other]), one, other)
        for one, place in places[0].items()
        for other in places[1]
        if places[1][other] == place and OUTPUT not in (one, other)
    )
    matches = {OUTPUT: OUTPUT}
    for distance, one, other in pairs:
        free = other not in matches and one not in matches.values()
        if free and (distance < _CLOSE or not only_close or places[0][one][1]):
            matches[other] = one
    return matches


def _distance(one: Floats, other: Floats) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm(one - other) / np.linalg.norm(one), nan=1e9))


def _places(file: ExposedGraph, values: Values) -> dict[str, tuple[object, ...]]:
    layers = {layer.name: layer for layer in file.layers}
    depths = _depths(file.model.graph, layers)
    return {name: (depths[name], layers[name].weighted, v.shape) for name, v in values.items()}


def _depths(graph: onnx.GraphProto, layers: Mapping[str, Layer]) -> dict[str, int]:
    depths: dict[str, int] = {}
    for node in graph.node:
        before = max((depths.get(name, 0) for name in node.input), default=0)
        depths |= {
            name: before + (name in layers and layers[name].weighted) for name in node.output
        }
    return depths
