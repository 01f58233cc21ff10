"""An ONNX file as the source."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.parser

from polu_export.errors import PoluError, explained
from polu_export.frontend.facts import Facts
from polu_export.frontend.hints import Hints
from polu_export.frontend.networks import onnx_ends
from polu_export.frontend.networks.of_onnx import OnnxNetwork
from polu_export.frontend.readers.onnx_notes import as_noted
from polu_export.frontend.source import Source, limit_weights
from polu_export.graph.protos import metadata, sort_nodes, without_bytes_input
from polu_export.package.contract import CONTRACT_KEY, Contract
from polu_export.package.migrate import scales_its_input
from polu_export.runtime.backends.onnx import Session


def read(path: str, hints: Hints) -> Source:
    """As a network that takes float32, with channels first."""
    model, contract = read_model(Path(path)), None
    if text := metadata(model).get(CONTRACT_KEY):
        with explained(f"the contract in {path} is damaged"):
            contract = Contract.from_json(text)
        without_bytes_input(model)
    with explained(f"cannot read {path}"):
        took_bytes = onnx_ends.take_floats(model)
        if contract is None and onnx_ends.is_channels_last(input_dims(model)[1:]):
            onnx_ends.take_channels_first(model)
    batch, *shape = input_dims(model) or [0, 0]
    known = took_bytes or scales_its_input(model)
    network = OnnxNetwork(model, batch=batch or None, standardizes=known)
    facts = Facts(tuple(shape) if all(shape) else None, known)
    if contract:
        return Source(network, facts).under(contract, contract.dynamic_size)
    return Source(network, as_noted(facts, model))


def read_model(path: Path) -> onnx.ModelProto:
    """The file with its weights inside, one input, and an opset that onnxruntime runs."""
    if path.stat().st_size >= 2**31:
        raise PoluError(f"{path} is past ONNX's limit of 2 GB")
    with explained(f"{path} is cut off or damaged"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
    limit_weights(tensor.dims for tensor in model.graph.initializer)
    with explained(f"cannot read the external data of {path}"):
        onnx.load_external_data_for_model(model, str(path.parent))
    with explained(f"{path} is cut off or damaged"):
        if not (model.graph.node and model.opset_import):  # A file ends with its opsets.
            raise ValueError("it has no graph or no opset")
        sort_nodes(model.graph)
        if model.functions:  # One that calls itself PoLU is believed only once it is recognised.
            model = onnx.inliner.inline_local_functions(model)
    for tensor in model.graph.initializer:
        floats = tensor.data_type in (tensor.FLOAT, tensor.FLOAT16) and tensor.dims
        if floats and not np.isfinite(onnx.numpy_helper.to_array(tensor)).all():
            raise PoluError(f"{tensor.name} holds non-finite values (NaN or infinity)")
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise PoluError(f"{path} must have one input, and has {len(inputs)}")
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    if any(e.domain in ("", "ai.onnx") and e.version > _newest_opset() for e in model.opset_import):
        with explained(f"{path} needs a newer opset than onnxruntime's {_newest_opset()}"):
            model = onnx.version_converter.convert_version(model, _newest_opset())
    # Before 4, weights had to be inputs.
    model.ir_version = max(8, onnx.helper.find_min_ir_version_for(model.opset_import, True))
    return model


def input_dims(model: onnx.ModelProto) -> list[int]:
    """0 where a size is free."""
    return [max(0, dim.dim_value) for dim in model.graph.input[0].type.tensor_type.shape.dim]


@cache
def _newest_opset() -> int:
    for opset in range(onnx.defs.onnx_opset_version(), 18, -1):
        version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
        header = f'<ir_version: {version}, opset_import: ["" : {opset}]>'
        model = onnx.parser.parse_model(
            f"{header} g (float[1] x) => (float[1] y) {{ y = Relu(x) }}"
        )
        with suppress(PoluError):
            Session(model.SerializeToString(), 1)
            return opset
    return 18
