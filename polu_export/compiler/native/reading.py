"""An ONNX graph as nodes. Whatever has no native form is refused by name."""

from collections.abc import Sequence

import onnx_ir as ir
from onnxscript import optimizer

from polu_export.compiler.fast import POOL_FIRST, UNMASKED
from polu_export.compiler.native import nodes
from polu_export.compiler.native.nodes import Node
from polu_export.compiler.native.operators import OPERATORS
from polu_export.compiler.native.operators.site import Reading, Site, dims_of
from polu_export.compiler.native.views import View, gathered
from polu_export.errors import PoluError
from polu_export.graph.rules import Step, repeated, transformed
from polu_export.graph.tools import set_input_shape, tidy
from polu_export.package.contract import Contract

_LARGEST_WEIGHT = 2**29  # values
_ADVICE = "export without --native"


def for_one_input(model: ir.Model, shape: Sequence[int]) -> ir.Model:
    """A copy in which every size is a number, so that no operator computes a shape."""

    def fix(copy: ir.Model) -> None:
        set_input_shape(copy, ir.Shape([1, *shape]))
        optimizer.fold_constants(
            copy,
            onnx_shape_inference=True,
            should_fold=lambda _: True,
            input_size_limit=_LARGEST_WEIGHT,
            output_size_limit=_LARGEST_WEIGHT,
        )

    model = transformed(model, [*UNMASKED, repeated(Step(fix)), tidy, POOL_FIRST])
    if unknown := sorted({node.op_type for node in model.graph} - OPERATORS.keys()):
        raise PoluError(f"native code has no form of {', '.join(unknown)}: {_ADVICE}")
    return model


def read_graph(graph: ir.Graph, contract: Contract, reading: Reading) -> Node:
    """The output node. `reading` then holds a view of each value."""
    where, dims = "an input", (1, *contract.shape)
    channels, height, width = (contract.shape[0], *(1, 1, *contract.shape[1:])[-2:])
    first = Node(nodes.INPUT, (channels, height, width), dtype=contract.dtype)
    try:
        if len(dims) > 4:
            raise NotImplementedError(f"of {list(contract.shape)}")
        floats = first / 255 if contract.dtype == "uint8" else first
        reading.views[graph.inputs[0]] = View.of(floats, dims)
        for node in graph:
            where = f"{node.op_type} ({node.outputs[0].name})"
            if node.outputs[0].dtype not in (ir.DataType.FLOAT, ir.DataType.BOOL):
                raise NotImplementedError(f"on {node.outputs[0].dtype}")
            made = OPERATORS[node.op_type](Site(node, reading))
            views = made if isinstance(made, list) else [made]
            if any(value.uses() for value in node.outputs[len(views) :]):
                raise NotImplementedError("with a second output")
            reading.views.update(zip(node.outputs, views, strict=False))
        last, stated = reading[graph.outputs[0]], dims_of(graph.outputs[0])
    except NotImplementedError as error:
        raise PoluError(f"native code has no form of {where} {error}: {_ADVICE}") from None
    # The library's callers make room for the contract's sizes, and it touches the graph's.
    if not stated == last.places.shape == (1, *contract.output_shape):
        raise PoluError(
            f"by ONNX's rules the output is {list(stated[1:])}, but the source's is "
            f"{list(contract.output_shape)}: {_ADVICE}"
        )
    rows = last.places.reshape(stated[1], -1, stated[-1] if stated[2:] else 1)
    result = gathered(last.node, rows.transpose(1, 2, 0))
    return Node(nodes.OUTPUT, result.shape, [result])
