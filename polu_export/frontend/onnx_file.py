"""An ONNX file as the source."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from polu_export.errors import PoluError, explained
from polu_export.frontend.source import Source, limit_weights
from polu_export.util.arrays import per_channel


def read_onnx(path: Path) -> Source:
    if path.stat().st_size >= 2**31:
        raise PoluError(f"{path} is past ONNX's limit of 2 GB")
    with explained(f"{path} is cut off or damaged"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
    limit_weights(tensor.dims for tensor in model.graph.initializer)
    with explained(f"cannot read the external data of {path}"):
        onnx.load_external_data_for_model(model, str(path.parent))
    with explained(f"{path} is cut off or damaged"):
        onnx.checker.check_model(model)
        # A function that calls itself PoLU is believed only once it has been recognised.
        model = onnx.inliner.inline_local_functions(model)
    for tensor in model.graph.initializer:
        floats = tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims
        if floats and not np.isfinite(onnx.numpy_helper.to_array(tensor)).all():
            raise PoluError(f"{tensor.name} holds non-finite values (NaN or infinity)")
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1 or len(model.graph.output) != 1:
        raise PoluError(f"{path} must have one input and one output, as a classifier does")
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 8)  # Before 4, weights had to be inputs.
    tensor_type = inputs[0].type.tensor_type
    if tensor_type.elem_type != onnx.TensorProto.FLOAT:
        raise PoluError(f"{path} does not take float32: export it again in float32")
    batch, *shape = [dim.dim_value for dim in tensor_type.shape.dim] or [0, 0]
    return Source(
        model, tuple(shape) if all(size > 0 for size in shape) else None, max(batch, 0) or None
    )


def fix_shape(model: onnx.ModelProto, shape: Sequence[int], batch: int | None) -> None:
    value = model.graph.input[0]
    dims = [batch or "batch", *shape]
    value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, dims))
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")


def standardize(
    model: onnx.ModelProto, mean: Sequence[float], std: Sequence[float], rank: int
) -> None:
    """Put `(x - mean) / std` in front of the graph."""
    graph = model.graph
    for name, values in (("preprocess.mean", mean), ("preprocess.std", std)):
        array = per_channel(np.array(values, np.float32), rank)
        graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    former, graph.input[0].name = graph.input[0].name, "preprocess.input"
    make = onnx.helper.make_node
    graph.node.insert(0, make("Div", ["preprocess.centred", "preprocess.std"], [former]))
    graph.node.insert(
        0, make("Sub", ["preprocess.input", "preprocess.mean"], ["preprocess.centred"])
    )
