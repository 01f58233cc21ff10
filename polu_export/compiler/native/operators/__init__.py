"""The table of ONNX operators that have a native form, each with the function that lowers it."""

from collections.abc import Callable
from functools import partial

from polu_export.compiler.native.operators import activations, movement, pools, products, reductions
from polu_export.compiler.native.operators.site import Site
from polu_export.compiler.native.views import View

OPERATORS: dict[str, Callable[[Site], View | list[View]]] = {
    **dict.fromkeys(activations.FORMULAS, activations.elementwise),
    "PoLU": activations.polu,
    "BatchNormalization": activations.batch_norm,
    **dict.fromkeys(("Conv", "Gemm", "MatMul"), products.weighted),
    "MaxPool": pools.max_pool,
    "AveragePool": pools.average_pool,
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), partial(reductions.reduction, "mean")),
    **dict.fromkeys(("ReduceMax", "GlobalMaxPool"), partial(reductions.reduction, "max")),
    "ReduceSum": partial(reductions.reduction, "add"),
    **dict.fromkeys(("Softmax", "LogSoftmax"), reductions.softmax),
    "ReduceL2": reductions.length,
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization"), reductions.norm),
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), movement.reshape),
    "Transpose": movement.transpose,
    "Expand": movement.expand,
    "Gather": movement.gather,
    "GatherND": movement.gather_nd,
    "DepthToSpace": movement.depth_to_space,
    "SpaceToDepth": movement.space_to_depth,
    "Slice": movement.cut,
    "Split": movement.split,
    "Concat": movement.concat,
    "Pad": movement.pad,
    "Resize": movement.resize,
}
