"""The steps from a plain ONNX export to `model.onnx`."""

import contextlib
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer
from onnxscript.rewriter import RewritePass
from onnxscript.rewriter.rules import common as rules

from polu_export.errors import PoluError
from polu_export.frontend.naming import module_paths, name_layers
from polu_export.frontend.recognize import recognize
from polu_export.graph.layers import VARIANT_KEY
from polu_export.graph.tools import constant, item_shape, tidy
from polu_export.util.arrays import INPUT, OUTPUT
from polu_ops import OP_TYPE, function

OPSET = 18
# Not onnxscript's default set: that drops `x + 1e-8` as a no-op, which under a power it is not.
_EXACT_RULES = (
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.materialize_reshape_shape_rule,
    rules.matmul_add_to_gemm_rule,
    rules.fuse_pad_into_conv_rule,
    rules.fuse_batchnorm_into_conv_rule,
    rules.fuse_batchnorm_into_gemm_rule,
)


@dataclass(frozen=True)
class Canonical:
    model: ir.Model
    former_names: dict[str, str]  # each layer's name in the plain export
    near_misses: list[str]


def canonicalize(plain: onnx.ModelProto, known: set[str] | None = None) -> Canonical:
    """`known` names the values that the reference can give; by default, all of `plain`'s."""
    if known is None:
        known = {name for node in plain.graph.node for name in node.output}
    model = ir.from_proto(_convert_opset(plain))
    paths = module_paths(model.graph)
    model.metadata_props.clear()
    _fold(model)
    _free_batch(model.graph)
    _state_pool_edges(model.graph)
    near_misses = recognize(model)
    missed = [paths.get(str(value.name)) or str(value.name) for value in near_misses]
    function.attach(model)
    _name_ends(model.graph)
    tidy(model)
    former_names = name_layers(model, paths, known)
    _scrub(model)
    variants = {function.variant_of(node) for node in model.graph if node.op_type == OP_TYPE}
    if variants:
        model.metadata_props[VARIANT_KEY] = ",".join(sorted(variants))
    return Canonical(model, former_names, missed)


def _convert_opset(plain: onnx.ModelProto) -> onnx.ModelProto:
    if any(entry.domain == "" and entry.version != OPSET for entry in plain.opset_import):
        # An operator newer than our opset keeps the model at its own.
        with contextlib.suppress(RuntimeError):
            return onnx.version_converter.convert_version(plain, OPSET)
    return plain


def _fold(model: ir.Model) -> None:
    """Fold constants and batch norm, and work out shapes."""
    common.InlinePass()(model)
    common.ShapeInferencePass()(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True, input_size_limit=2**26)
        common.RemoveUnusedNodesPass()(model)
        RewritePass(_EXACT_RULES)(model)
        tidy(model)


def _free_batch(graph: ir.Graph) -> None:
    """Undo a batch size that the exporter froze. The gate then runs other sizes to prove it."""
    shape = graph.inputs[0].shape
    assert shape is not None
    frozen = shape[0] if isinstance(shape[0], int) else None
    for node in graph:
        target = constant(node.inputs[1]) if node.op_type == "Reshape" else None
        result = node.outputs[0].shape
        if target is not None and result and frozen and result[0] == frozen:
            free = np.array([-1, *result[1:]], np.int64)
            holder = ir.node("Constant", [], {"value": ir.tensor(free)})
            node.prepend(holder)
            node.replace_input_with(1, holder.outputs[0])
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        if value.shape and constant(value) is None and value.shape[0] == shape[0]:
            value.shape = ir.Shape(["batch", *value.shape[1:]])


def _state_pool_edges(graph: ir.Graph) -> None:
    """Without padding there is none to count, but runtimes disagree on that in ceil mode."""
    for node in graph:
        unpadded = (
            not any(node.attributes.get_ints("pads", ()))
            and node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        )
        if node.op_type == "AveragePool" and unpadded:
            node.attributes["count_include_pad"] = ir.AttrInt64("count_include_pad", 0)


def _name_ends(graph: ir.Graph) -> None:
    shape = item_shape(graph.outputs[0])
    if shape is not None and len(shape) != 1:
        raise PoluError(f"the network gives {['batch', *shape]}, but logits are [batch, classes]")
    graph.inputs[0].name, graph.outputs[0].name = INPUT, OUTPUT


def _scrub(model: ir.Model) -> None:
    """Drop what exporters leave behind: stack traces hold paths of the user's machine."""
    common.ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        graph.name = "model"
        values = [
            *graph.inputs,
            *graph.initializers.values(),
            *(v for n in graph for v in n.outputs),
        ]
        for value in values:
            value.metadata_props.clear()
            value.doc_string = None
    model.doc_string, model.producer_name, model.producer_version = None, "polu-export", None
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    model.ir_version = max(8, onnx.helper.find_min_ir_version_for([opset]))
