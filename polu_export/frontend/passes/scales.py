"""The scale of `PoLU(s x) / s`, folded into the weights on either side of it.

W x s = (W s) x, and a scale above zero commutes with pools and reshapes. Beside a residual sum
there is no weight to take it, and it stays as a `Mul`.
"""

import onnx_ir as ir

from polu_export.graph.operators import WEIGHTED
from polu_export.graph.tools import constant
from polu_ops import OP_TYPE

_COMMUTING = {
    "AveragePool", "Flatten", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMean",
    "Reshape", "Transpose",
}  # fmt: skip


def fold_scales(model: ir.Model) -> None:
    for polu in [node for node in model.graph if node.op_type == OP_TYPE]:
        before = polu.inputs[0] and polu.inputs[0].producer()
        after = polu.outputs[0].consumers()
        if before and len(after) == 1 and (up := _factor(before)) and (down := _factor(after[0])):
            _fold_back(before, up)
            _fold_on(after[0], down)


def _factor(node: ir.Node) -> float | None:
    factor = constant(node.inputs[1]) if node.op_type == "Mul" else None
    return factor.item() if factor is not None and factor.size == 1 and factor.item() > 0 else None


def _has_own_weights(node: ir.Node | None) -> bool:
    return (
        node is not None
        and node.op_type in WEIGHTED - {"Einsum"}  # It may have any number of factors.
        and all(constant(value) is not None for value in node.inputs[1:] if value)
    )


def _scale_weights(node: ir.Node, factor: float, places: range) -> None:
    assert node.graph
    for i in places:
        if (old := node.inputs[i]) and (values := constant(old)) is not None:
            scaled = ir.tensor(values * values.dtype.type(factor))
            if len(old.uses()) == 1 and old.is_initializer():
                old.const_value = scaled
            else:
                holder = ir.node("Constant", [], {"value": scaled})
                node.prepend(holder)
                node.replace_input_with(i, holder.outputs[0])


def _bypass(scale: ir.Node) -> None:
    assert scale.graph and scale.inputs[0]
    scale.outputs[0].replace_all_uses_with(scale.inputs[0])
    scale.graph.remove(scale, safe=True)


def _fold_back(scale: ir.Node, factor: float) -> None:
    x = scale.inputs[0]
    if x and (linear := x.producer()) and _has_own_weights(linear) and len(x.uses()) == 1:
        _scale_weights(linear, factor, range(1, len(linear.inputs)))
        name, scale.outputs[0].name = scale.outputs[0].name, None
        x.name = name  # It now holds the scaled value.
        _bypass(scale)


def _fold_on(scale: ir.Node, factor: float) -> None:
    values, linears = [scale.outputs[0]], []
    for value in values:
        if value.is_graph_output():
            return
        for node, place in value.uses():
            if place == 0 and node.op_type in _COMMUTING:
                values.append(node.outputs[0])
            elif place == 0 and _has_own_weights(node):
                linears.append(node)
            elif node.op_type != "Shape":
                return
    for linear in linears:
        _scale_weights(linear, factor, range(1, 2))
    for value in values[1:]:  # These no longer hold what the source computes under their names.
        value.name = f"{value.name}.unscaled"
    _bypass(scale)
