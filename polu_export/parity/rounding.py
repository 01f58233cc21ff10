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
from onnx import helper

from polu_export.runtime.backends.onnx import Session
from polu_export.util.arrays import Floats

STEP = 2.0**-22  # four roundings of float32, since an operator makes several
HALF_STEP = 2.0**-11  # one rounding of float16
_WEIGHTED = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_SUMS = {
    "Add", "AveragePool", "BatchNormalization", "GlobalAveragePool", "GroupNormalization",
    "InstanceNormalization", "LayerNormalization", "LogSoftmax", "ReduceMean", "ReduceSum",
    "Softmax", "Sub", "Sum",
}  # fmt: skip
# Runtimes compute these from a value near 1, so their error does not shrink with their result.
_FROM_ONE = {"Celu", "Elu", "Erf", "HardSigmoid", "Selu", "Sigmoid", "Softplus", "Tanh"}
_FROM_ONE_TIMES_X = {"Gelu", "HardSwish", "Mish"}


def shaken(model: onnx.ModelProto, weight_step: float = 0) -> onnx.ModelProto:
    """A copy with the same names. `weight_step` is how coarsely its weights may be rounded."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, numbers = result.graph, count()
    floats = {
        value.name
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    } - {tensor.name for tensor in graph.initializer}
    del graph.node[:]

    def add(op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"@shaken{next(numbers)}"
        graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def noise(like: str, step: float) -> str:
        return add("RandomUniformLike", like, low=-step, high=step, seed=float(next(numbers)))

    for original in model.graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        if node.op_type in _WEIGHTED | _SUMS:
            step = STEP + weight_step * (node.op_type in _WEIGHTED)
            for i, name in enumerate(node.input):
                if name in floats:
                    node.input[i] = add("Add", name, add("Mul", name, noise(name, step)))
        if node.op_type in _FROM_ONE | _FROM_ONE_TIMES_X:
            name, node.output[0] = node.output[0], f"@shaken{next(numbers)}"
            graph.node.append(node)
            error = noise(node.input[0], STEP)
            if node.op_type in _FROM_ONE_TIMES_X:
                error = add("Mul", error, node.input[0])
            add("Add", node.output[0], error, output=name)
        else:
            graph.node.append(node)
    return result


def outputs_moved(model: onnx.ModelProto, inputs: Floats) -> Floats:
    """By how much rounding moves each output."""
    found = []
    for graph in (model, shaken(model)):
        session = Session(graph.SerializeToString(), level="none", once=True)
        found.append(np.concatenate([session(x[None]) for x in inputs]))
    moved: Floats = found[1] - found[0]
    return moved
