"""How far rounding alone can move a graph's values.

Terms that cancel, or an activation that subtracts 1 from nearly 1, leave a small result with the
rounding of large ones. A limit relative to the result would then fail a correct file. So the graph
is run a second time with every operator's inputs moved by a rounding step, and what its values move
by is what rounding can do. No file's own error plays a part.
"""

from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from polu_export.graph.layers import Noise
from polu_export.graph.operators import WEIGHTED
from polu_export.graph.protos import cut
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.engine import AnyBatch
from polu_export.util.arrays import INPUT, OUTPUT, Array, Floats

STEP = 2.0**-22  # four roundings of float32, since an operator makes several
# A sum's roundings add up as the root of its length. Those of like terms add up as the length
# itself, which runtimes divide among a vector's lanes.
_ADDITION, _PARTS = 2.0**-24, 16
_REDUCING = {"AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum"}
_CANCELLING = {
    "Add", "BatchNormalization", "GroupNormalization", "InstanceNormalization",
    "LayerNormalization", "LogSoftmax", "Softmax", "Sub", "Sum",
}  # fmt: skip
# Runtimes compute these from a value near 1, so their error does not shrink with their result.
_FROM_ONE = {"Celu", "Elu", "Erf", "HardSigmoid", "Selu", "Sigmoid", "Softplus", "Tanh"}
_FROM_ONE_TIMES_X = {"Gelu", "HardSwish", "Mish"}


def shaken(
    model: onnx.ModelProto, weight_step: float = 0, value_step: float = 0
) -> onnx.ModelProto:
    """A copy with the same names. The steps say how coarsely weights and values may be rounded."""
    result = onnx.shape_inference.infer_shapes(model)
    graph, shaker = result.graph, _Shaker(result.graph)
    floats = {
        value.name
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    } - {tensor.name for tensor in graph.initializer}
    # A bias or a norm's mean rounds the same way at every pixel, so no average removes its error.
    floats |= {
        t.name
        for t in graph.initializer
        if t.data_type == t.FLOAT and sum(n > 1 for n in t.dims) < 2
    }
    del graph.node[:]
    for original in model.graph.node:
        node, kind = onnx.NodeProto(), "" if original.domain else original.op_type
        node.CopyFrom(original)
        if kind in WEIGHTED | _REDUCING | _CANCELLING:
            step = STEP + value_step + weight_step * (kind in WEIGHTED)
            node.input[:] = [shaker.moved(n, step) if n in floats else n for n in node.input]
        if (
            kind in WEIGHTED | _REDUCING | _FROM_ONE | _FROM_ONE_TIMES_X
            and node.output[0] in floats
        ):
            name, node.output[0] = node.output[0], shaker.name()
            graph.node.append(node)
            shaker.add("Add", node.output[0], shaker.error_of(node), output=name)
        else:
            graph.node.append(node)
    return result


def noisy(noise: Noise) -> onnx.ModelProto:
    """A copy of the graph that adds this noise to its values, under the same names."""
    result = onnx.ModelProto()
    result.CopyFrom(noise.graph)
    shaker = _Shaker(result.graph)
    del result.graph.node[:]
    for node in noise.graph.graph.node:
        result.graph.node.append(node)
        if (name := node.output[0]) in noise.deviations:
            exact = result.graph.node[-1].output[0] = shaker.name()
            size = shaker.constant(noise.deviations[name].astype(np.float32))
            error = shaker.add("Mul", shaker.noise(exact, 3**0.5), size)
            shaker.add("Add", exact, error, output=name)
    return result


class _Shaker:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._numbers = graph, count()

    def name(self) -> str:
        return f"@shaken{next(self._numbers)}"

    def add(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self.name()
        self._graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def moved(self, value: str, step: float) -> str:
        return self.add("Add", value, self.add("Mul", value, self.noise(value, step)))

    def error_of(self, node: onnx.NodeProto) -> str:
        x, y = node.input[0], node.output[0]
        if node.op_type in _FROM_ONE:
            return self.noise(y, STEP)
        if node.op_type in _FROM_ONE_TIMES_X:
            return self.add("Mul", x, self.noise(y, STEP))
        if node.op_type in _REDUCING:
            terms = self.add("Div", self._count("Size", x), self._count("Size", y))
        elif node.op_type == "Conv":
            terms = self.add("Div", self._count("Size", node.input[1]), self._side(y, 1))
        else:
            terms = self._side(x, -1)
        coherent = self.add("Div", terms, self.constant(np.array(_PARTS, np.float32)))
        growth = self.add("Max", self.add("Sqrt", terms), coherent)
        return self.add("Mul", self.add("Mul", y, self.noise(y, _ADDITION)), growth)

    def constant(self, value: Array) -> str:
        return self.add("Constant", value=numpy_helper.from_array(value))

    def _side(self, value: str, axis: int) -> str:
        return self.add("Gather", self._count("Shape", value), self.constant(np.array(axis)))

    def _count(self, op_type: str, value: str) -> str:
        return self.add("Cast", self.add(op_type, value), to=onnx.TensorProto.FLOAT)

    def noise(self, like: str, step: float) -> str:
        seed = float(next(self._numbers))
        return self.add("RandomUniformLike", like, low=-step, high=step, seed=seed)


def outputs_moved(model: onnx.ModelProto, inputs: Floats, batch: int | None) -> Floats:
    """By how much rounding moves each output. `batch` is the only size that the graph takes."""
    found, size = [], batch or 1
    for form in (model, shaken(model)):
        x = {form.graph.input[0].name: np.resize(inputs, (size, *inputs.shape[1:]))}
        session = Session(cut(form, [form.graph.output[0].name], x)[0], level="none", once=True)
        found.append(AnyBatch(session, size).run({INPUT: inputs}, [OUTPUT])[OUTPUT])
    moved: Floats = found[1] - found[0]
    return moved
