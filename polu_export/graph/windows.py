"""How a convolution or a pool slides over its input."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from polu_export.graph.tools import item_shape


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]  # padding
    after: tuple[int, ...]  # how far the last window really reaches past the input


def window_of(node: ir.Node) -> Window:
    """For a node whose input and output have known sizes."""
    ends = (node.inputs[0], node.outputs[0])
    inputs, outputs = (np.array((item_shape(value) or ())[1:]) for value in ends)
    given, ones = node.attributes, [1] * len(inputs)
    taps = given.get_ints("kernel_shape") or (item_shape(node.inputs[1]) or ())[1:]
    strides, dilations = given.get_ints("strides", ones), given.get_ints("dilations", ones)
    total = (outputs - 1) * strides + (np.array(taps) - 1) * dilations + 1 - inputs
    before = np.array(given.get_ints("pads", [0] * len(inputs))[: len(inputs)])
    if (mode := given.get_string("auto_pad", "")).startswith("SAME"):
        before = (total.clip(0) + (mode == "SAME_LOWER")) // 2
    fields = (taps, strides, dilations, before, (total - before).clip(0))
    return Window(*(tuple(map(int, field)) for field in fields))
