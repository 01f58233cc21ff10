"""A network that is an ONNX graph."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
import onnx_ir as ir

from polu_export.errors import PoluError
from polu_export.frontend.facts import Facts
from polu_export.frontend.networks import Graph, Network, onnx_ends
from polu_export.frontend.passes import canonicalize
from polu_export.graph.operators import is_quantized, is_standard
from polu_export.parity.reference import SourceGraph, graph_reference
from polu_export.runtime.backends.onnx import Level, Session
from polu_export.util.arrays import OUTPUT, Runner


@dataclass(frozen=True)
class OnnxNetwork(Network):
    model: onnx.ModelProto
    name = "the source ONNX file"

    @property
    def quantized(self) -> bool:
        return is_quantized(self.model.graph.node)

    def takes(self, asked: tuple[int, ...]) -> tuple[int, ...]:
        """The file has been turned to channels first."""
        return (asked[2], *asked[:2]) if onnx_ends.is_channels_last(asked) else asked

    def runner(self, threads: int, provider: str, level: Level) -> Runner:
        # Only its optimiser runs a quantised graph in integers, as its owner does.
        level = "all" if self.quantized else level
        return Session(self.model.SerializeToString(), threads, provider, level, once=True)

    def adapted(self, facts: Facts) -> tuple[Self, bool]:
        return self, onnx_ends.adapt(self.model, self, facts)

    def graph(self, shape: tuple[int, ...], dynamic_size: bool) -> Graph:
        model, plain = self.model, onnx.ModelProto()
        dims = model.graph.input[0].type.tensor_type.shape.dim
        if dynamic_size and any(dim.dim_value > 0 for dim in dims[2:]):
            raise PoluError("the file takes only one size of picture: drop --dynamic-size")
        sizes = (shape[0], "height", "width") if dynamic_size else shape
        plain.CopyFrom(model)
        onnx_ends.set_shape(plain, [self.batch or "batch", *sizes])
        plain.graph.output[0].type.tensor_type.ClearField("shape")
        if not is_standard(plain):
            larger = (shape[0], *(side + 32 * dynamic_size for side in shape[1:]))
            shapes = (self.batch or 2, *shape), (self.batch or 3, *larger)
            onnx_ends.observe_shapes(plain, [np.full(dims, 0.5, np.float32) for dims in shapes])
        canonical = canonicalize(ir.from_proto(plain))
        names = canonical.former_names | {OUTPUT: model.graph.output[0].name}
        own = SourceGraph(lambda: model, names)
        return Graph(canonical, graph_reference(model, names), own, self.batch)
