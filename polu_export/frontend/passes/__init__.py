"""The passes from a plain ONNX export to `model.onnx`."""

from contextlib import suppress
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer
from onnxscript.rewriter import RewritePass
from onnxscript.rewriter.rules import common as rules

from polu_export.frontend.passes.batch import free_batch
from polu_export.frontend.passes.naming import module_paths, name_layers
from polu_export.frontend.passes.pools import state_pool_edges
from polu_export.frontend.passes.recognize import recognize
from polu_export.frontend.passes.scales import fold_scales
from polu_export.graph.layers import LAYERS_KEY, VARIANT_KEY, encode_layers
from polu_export.graph.operators import is_quantized
from polu_export.graph.rules import Step, repeated
from polu_export.graph.tools import tidy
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
    rules.no_op_dynamic_scatter_nd_rule,
    rules.no_op_static_scatter_nd_rule,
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


def canonicalize(model: ir.Model, known: set[str] | None = None) -> Canonical:
    """`known` names the values that the reference can give; by default, all of `model`'s."""
    if known is None:
        known = {str(value.name) for node in model.graph for value in node.outputs}
    if is_quantized(model.graph):
        return _as_it_is(model)
    model = _in_our_opset(model)
    paths = module_paths(model.graph)
    model.metadata_props.clear()
    ir.passes.PassManager(_BEFORE_RECOGNITION)(model)
    missed = [paths.get(str(value.name)) or str(value.name) for value in recognize(model)]
    ir.passes.PassManager(_AFTER_RECOGNITION)(model)
    former_names = name_layers(model, paths, known)
    _scrub(model)
    variants = {function.variant_of(node) for node in model.graph if node.op_type == OP_TYPE}
    if variants:
        model.metadata_props[VARIANT_KEY] = ",".join(sorted(variants))
    return Canonical(model, former_names, missed)


def _as_it_is(model: ir.Model) -> Canonical:
    """A rewrite would part operators that onnxruntime runs as one, and so would a test by layer."""
    model.metadata_props.clear()
    ir.passes.PassManager(_UNCHANGED)(model)
    model.metadata_props[LAYERS_KEY] = encode_layers([])
    _scrub(model)
    return Canonical(model, {}, [])


def _in_our_opset(model: ir.Model) -> ir.Model:
    """An operator or attribute that is newer than our opset keeps the model at its own."""
    if model.opset_imports[""] != OPSET:
        with suppress(
            RuntimeError, onnx.checker.ValidationError, onnx.version_converter.ConvertError
        ):
            converted = onnx.version_converter.convert_version(ir.to_proto(model), OPSET)
            context = onnx.checker.C.CheckerContext()
            context.ir_version = converted.ir_version
            context.opset_imports = {e.domain: e.version for e in converted.opset_import}
            for node in converted.graph.node:
                if not node.domain and not any(a.HasField("g") for a in node.attribute):
                    onnx.checker.check_node(node, context)
            return ir.from_proto(converted)
    return model


def _fold_constants(model: ir.Model) -> None:
    limit = 2**29  # values: a weight may be computed, as under weight norm
    optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        input_size_limit=limit,
        output_size_limit=2**18,
        should_fold=lambda node: False if node.op_type == "DequantizeLinear" else None,
    )


def _name_ends(model: ir.Model) -> None:
    graph = model.graph
    for value in [*graph.initializers.values(), *(v for node in graph for v in node.outputs)]:
        if value.name in (INPUT, OUTPUT):
            value.name = f"{value.name}.inner"
    graph.inputs[0].name, graph.outputs[0].name = INPUT, OUTPUT


def _scrub(model: ir.Model) -> None:
    """Drop what exporters leave behind: stack traces hold paths of the user's machine."""
    common.ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        graph.name = "model"
        made = (value for node in graph for value in node.outputs)
        for value in [*graph.inputs, *graph.initializers.values(), *made]:
            value.metadata_props.clear()
            value.doc_string = None
    model.doc_string, model.producer_name, model.producer_version = None, "polu-export", None
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    model.ir_version = max(8, onnx.helper.find_min_ir_version_for([opset]))


_BEFORE_RECOGNITION = (
    common.InlinePass(),
    common.ShapeInferencePass(strict_mode=False),  # A pool's stated size may contradict ONNX's.
    Step(state_pool_edges),
    repeated(
        Step(_fold_constants), common.RemoveUnusedNodesPass(), RewritePass(_EXACT_RULES), tidy
    ),
    Step(free_batch),
)
_UNCHANGED = (
    common.RemoveUnusedNodesPass(),
    common.ShapeInferencePass(),
    Step(free_batch),
    Step(_name_ends),
    common.RemoveUnusedNodesPass(),
    common.NameFixPass(),
)
_AFTER_RECOGNITION = (
    Step(function.attach),
    common.RemoveUnusedNodesPass(),
    Step(fold_scales),
    Step(_name_ends),
    tidy,
)
