"""Pools in ceil mode or with dilation, on whose edges runtimes disagree."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from polu_export.graph.tools import item_shape


def state_pool_edges(model: ir.Model) -> None:
    for node in model.graph:
        given = node.attributes
        dilated = node.op_type.endswith("Pool") and max(given.get_ints("dilations", [1])) > 1
        same = given.get_string("auto_pad", "").startswith("SAME")
        if dilated and same and item_shape(node.inputs[0]):
            _state_padding(model, node)
        explicit = given.get_string("auto_pad", "NOTSET") == "NOTSET"
        if node.op_type == "AveragePool" and explicit and not any(given.get_ints("pads", ())):
            given.add(ir.AttrInt64("count_include_pad", 0))  # There is no padding to count.
        if given.get_int("ceil_mode") and explicit and item_shape(node.inputs[0]):
            _drop_empty_window(model, node)


def _state_padding(model: ir.Model, node: ir.Node) -> None:
    """onnxruntime, which runs the source, pads such a pool as if it had no dilation."""
    given, sizes = node.attributes, np.array((item_shape(node.inputs[0]) or ())[1:])
    strides = np.array(given.get_ints("strides", [1] * len(sizes)))
    total = ((sizes - 1) // strides * strides + given.get_ints("kernel_shape") - sizes).clip(0)
    before = (total + (given.pop("auto_pad").as_string() == "SAME_LOWER")) // 2
    given.add(ir.AttrInt64s("pads", [*before.tolist(), *(total - before).tolist()]))
    _infer_again(model, node)


def _drop_empty_window(model: ir.Model, node: ir.Node) -> None:
    """A last window that would start in the padding is not computed, but ONNX counts it."""
    given, sizes = node.attributes, np.array((item_shape(node.inputs[0]) or ())[1:])
    ones = [1] * len(sizes)
    strides, dilations = (np.array(given.get_ints(n, ones)) for n in ("strides", "dilations"))
    before, after = np.reshape(given.get_ints("pads", [0, 0] * len(sizes)), (2, -1))
    span = (np.array(given.get_ints("kernel_shape")) - 1) * dilations + 1
    last = -((span - sizes - before - after) // strides) * strides
    empty = last >= sizes + before
    if not empty.any():
        return
    reach = last - strides * empty + span - sizes - before
    given.add(ir.AttrInt64("ceil_mode", 0))
    given.add(ir.AttrInt64s("pads", [*before.tolist(), *np.maximum(after * empty, reach).tolist()]))
    if (item_shape(node.outputs[0]) or ())[1:] != tuple(last // strides + ~empty):
        _infer_again(model, node)


def _infer_again(model: ir.Model, first: ir.Node) -> None:
    for node in model.graph[model.graph.index(first) :]:
        for value in node.outputs:
            value.shape = None
    common.ShapeInferencePass()(model)
