"""Swapping a network's ReLUs for PoLUs."""

import copy
import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn import functional

from polu_export.errors import PoluError, explained
from polu_ops.module import PoLU

_RELUS = (functional.relu, functional.relu_, torch.relu, torch.relu_, "relu", "relu_")
_KEEP_WIDTH = (
    nn.ReLU, nn.Identity, nn.Dropout, nn.Dropout2d, nn.MaxPool2d, nn.AvgPool2d,
    nn.AdaptiveAvgPool2d, PoLU, functional.max_pool2d, functional.avg_pool2d, functional.dropout,
    *_RELUS,
)  # fmt: skip


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, PoLU) or super().is_leaf_module(module, name)


def convert(model: nn.Module, example: Tensor | None = None, **options: Any) -> nn.Module:
    """A copy of `model` with a channel-wise PoLU for each use of ReLU, to be fine-tuned.

    Widths are read from the layers before each ReLU, or from a run on `example`. `options` go to
    `PoLU`. A network that calls ReLU as a function, or one ReLU module twice, comes back as a
    `torch.fx.GraphModule` with the same parameter names.
    """
    model = copy.deepcopy(model)
    modes = {module: module.training for module in model.modules()}
    with explained("cannot trace the network to find its ReLUs"):
        in_training = fx.GraphModule(model, _Tracer().trace(model.train())).code
        traced = fx.GraphModule(model, _Tracer().trace(model.eval()))
        if example is not None:
            ShapeProp(traced).propagate(example)
    for module, training in modes.items():
        module.training = training
    traced.training = model.training
    relus = [node for node in traced.graph.nodes if _operation(traced, node) in (nn.ReLU, *_RELUS)]
    if not relus:
        raise PoluError("the network has no ReLU to convert")
    device = next((parameter.device for parameter in model.parameters()), None)
    polus = [
        PoLU(_width(traced, node), **options).to(device).train(model.training) for node in relus
    ]

    uses = Counter(node.target for node in relus)
    if all(node.op == "call_module" and uses[node.target] == 1 and node.users for node in relus):
        for node, polu in zip(relus, polus, strict=True):
            model.set_submodule(node.target, polu)
        return model
    if in_training != traced.code:
        raise PoluError("forward() depends on self.training: give each ReLU its own nn.ReLU module")
    for i, (node, polu) in enumerate(zip(relus, polus, strict=True), start=1):
        if not node.users:
            raise PoluError(f"the result of the in-place {node.name} is not used: assign it")
        name = f"polu{i}"
        while hasattr(traced, name):
            name += "_"
        traced.add_submodule(name, polu)
        node.op, node.target, node.args, node.kwargs = (
            "call_module",
            name,
            (node.all_input_nodes[0],),
            {},
        )
    traced.recompile()
    return traced


def _operation(traced: fx.GraphModule, node: fx.Node) -> object:
    if node.op == "call_module":
        return type(traced.get_submodule(str(node.target)))
    return node.target if node.op in ("call_function", "call_method") else None


def _width(traced: fx.GraphModule, node: fx.Node) -> int:
    if "tensor_meta" in node.meta:
        return int(node.meta["tensor_meta"].shape[1])
    operation, inputs = _operation(traced, node), node.all_input_nodes
    if node.op == "call_module":
        module = traced.get_submodule(str(node.target))
        for name in ("out_channels", "out_features", "num_features", "num_channels"):
            if hasattr(module, name):
                return int(getattr(module, name))
    if operation in _KEEP_WIDTH:
        return _width(traced, inputs[0])
    if operation in (operator.add, operator.iadd, torch.add):
        return _width(traced, inputs[0] if inputs[0].op != "placeholder" else inputs[-1])
    raise PoluError(f"cannot tell how many channels {node.name} has: pass an example input")
