"""A tail that ends in codes, with its last scales, biases and clips done by the rounding itself."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polu_export.compiler.native.nodes import Node, fixed


def folded(tail: Sequence[Node]) -> list[Node]:
    if not tail or tail[-1].kind != "Quantize":
        return list(tail)
    *kept, last = tail
    uses = Counter(x for node in tail for x in node.inputs)
    x, *given, nothing = last.inputs
    factor, offset, low, high = (np.asarray(node.array, np.float64) for node in given)
    while x in kept and uses[x] == 1 and len(x.inputs) == 2:
        (inner, value), kind = (x.inputs[0], x.inputs[1].array), x.kind
        if value is None or value.shape[1:] != (1, 1) or not np.isfinite(value).all():
            break
        if kind == "Add":
            offset = offset + value * factor
        elif kind == "Mul" and (value > 0).all():
            factor = factor * value
        elif kind in ("Max", "Min"):
            edge = np.clip(value * factor + offset, low, high)
            low, high = (edge, high) if kind == "Max" else (low, edge)
        else:
            break
        kept.remove(x)
        x = inner
    numbers = (fixed(v[:1] if (v == v[:1]).all() else v) for v in (factor, offset, low, high))
    return [*kept, replace(last, inputs=[x, *numbers, nothing])]
