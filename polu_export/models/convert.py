"""Swapping a network's activations for PoLUs."""

import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn import functional

from polu_export.errors import PoluError, explained, one_line, warn
from polu_export.models.activations import RECTIFIERS, Calls, function_kind, module_kind
from polu_export.models.copying import copy_module
from polu_ops.module import PoLU

# The negative branch starts at s^(a - 1) of its size. At e^-6, a ResNet-18's features moved by 15%.
_LOG_START_GAIN = -10
_LARGEST_EXPONENT = 0.75  # s is then e^40. Much more, and s x would overflow float32.
_KEEP_WIDTH = (
    nn.Identity, nn.Dropout, nn.Dropout2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, PoLU,
    functional.max_pool2d, functional.avg_pool2d, functional.dropout,
)  # fmt: skip
_Make = Callable[[str, int, int], nn.Module]  # from the kind, the channels and their axis


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        known = isinstance(module, PoLU) or module_kind(module) is not None
        return known or super().is_leaf_module(module, name)


def convert(
    model: nn.Module, example: Tensor | None = None, *, keep_answers: bool = True, **options: Any
) -> nn.Module:
    """A copy of `model` with a channel-wise PoLU for each use of ReLU or ReLU6.

    Each PoLU starts as the rectifier that it replaces, so a trained network keeps its answers.
    With `keep_answers=False`, for training from nothing, plain PoLUs replace SiLU, GELU and
    Hardswish too. A warning names each activation that is left.

    Widths are read from the layers before each activation, or from a run on `example`. `options`
    go to `PoLU`. A network that calls an activation as a function, or one module twice, comes
    back as a `torch.fx.GraphModule` with the same parameter names.
    """
    model = copy_module(model)
    device = next((parameter.device for parameter in model.parameters()), None)
    modes = {module: module.training for module in model.modules()}
    if keep_answers:
        options.setdefault("max_slope", 1.0)
        if "scale" not in options:
            options["scale"] = _start_scale(options.get("exponent", 0.5))

    def make(kind: str, channels: int, axis: int) -> nn.Module:
        settings: dict[str, Any] = {"axis": axis} | options
        layer: nn.Module = PoLU(channels, **settings)
        if kind == "ReLU6" and keep_answers:
            layer = nn.Sequential(layer, nn.Hardtanh(-6, 6))
        return layer.to(device).train(modes[model])

    def wanted(kind: str | None) -> bool:
        return kind in RECTIFIERS or (kind in ("SiLU", "GELU", "Hardswish") and not keep_answers)

    result, kinds = _converted(model, example, wanted, make)
    for module in result.modules():
        module.training = modes.get(module, modes[model])
    left = ", ".join(f"{count} {kind}" for kind, count in kinds.items() if not wanted(kind))
    why = "PoLU cannot start as these; keep_answers=False replaces SiLU, GELU and Hardswish"
    if not any(map(wanted, kinds)):
        raise PoluError("the network has no ReLU to convert" + f", only {left}: {why}" * bool(left))
    if left:
        warn(f"convert left {left} as they are: {why}")
    return result


def _start_scale(exponent: float) -> float:
    if exponent > _LARGEST_EXPONENT:
        raise PoluError(
            f"PoLU can start as ReLU only with an exponent of at most {_LARGEST_EXPONENT}, "
            f"not {exponent}"
        )
    return math.exp(_LOG_START_GAIN / (exponent - 1))


def _converted(
    model: nn.Module, example: Tensor | None, wanted: Callable[[str | None], bool], make: _Make
) -> tuple[nn.Module, Counter[str]]:
    """`model` is changed in place. Also gives how many activations of each kind it had."""
    try:
        in_training = fx.GraphModule(model, _Tracer().trace(model.train())).code
        traced = fx.GraphModule(model, _Tracer().trace(model.eval()))
    except Exception as error:
        if example is None:
            cause = one_line(error)
            raise PoluError(f"cannot trace the network ({cause}): pass an example") from error
        return model, _by_running(model.eval(), example, wanted, make)
    if example is not None:
        if in_training != traced.code:
            kinds = _by_running(model, example, wanted, make)
            if any(map(wanted, kinds)):
                return model, kinds
        with explained("the network does not run on the example"), torch.no_grad():
            ShapeProp(traced).propagate(example)
    kinds = Counter(filter(None, (_kind(traced, node) for node in traced.graph.nodes)))
    return _by_graph(model, traced, in_training == traced.code, wanted, make), kinds


def _by_graph(
    model: nn.Module,
    traced: fx.GraphModule,
    same_in_training: bool,
    wanted: Callable[[str | None], bool],
    make: _Make,
) -> nn.Module:
    nodes = {node: kind for node in traced.graph.nodes if (kind := _kind(traced, node))}
    layers = {n: make(kind, *_channels(traced, n)) for n, kind in nodes.items() if wanted(kind)}
    uses = Counter(node.target for node in layers)
    if all(node.op == "call_module" and uses[node.target] == 1 and node.users for node in layers):
        for node, layer in layers.items():
            model.set_submodule(node.target, layer)
        return model
    if not same_in_training:
        raise PoluError(
            "forward() depends on self.training: pass an example, or give each activation its "
            "own module"
        )
    for i, (node, layer) in enumerate(layers.items(), start=1):
        if not node.users:
            raise PoluError(f"the result of the in-place {node.name} is not used: assign it")
        name = f"polu{i}"
        while hasattr(traced, name):
            name += "_"
        traced.add_submodule(name, layer)
        node.args, node.kwargs = (node.all_input_nodes[0],), {}
        node.op, node.target = "call_module", name
    traced.recompile()
    return traced


def _by_running(
    model: nn.Module, example: Tensor, wanted: Callable[[str | None], bool], make: _Make
) -> Counter[str]:
    """For a network that has no one graph. Its parts that call a function may each have one."""
    with explained("the network does not run on the example"):
        calls = Calls.of(model, example)
    kinds: Counter[str] = Counter()
    for name, part in list(model.named_modules()):
        if part in calls.functions and name and part in calls.inputs:
            converted, found = _converted(part, calls.inputs[part], wanted, make)
            model.set_submodule(name, converted)
            kinds += found
            for inner in part.modules():
                calls.functions.pop(inner, None)
    kinds.update(f"{kind} in code" for called in calls.functions.values() for kind in called)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if (kind := module_kind(module)) and module in calls.channels:
            kinds[kind] += 1
            places = calls.channels[module]  # Where their widths differ, they share one exponent.
            if wanted(kind):
                model.set_submodule(
                    name, make(kind, *(next(iter(places)) if len(places) == 1 else (1, 1)))
                )
    return kinds


def _kind(traced: fx.GraphModule, node: fx.Node) -> str | None:
    if node.op == "call_module":
        return module_kind(traced.get_submodule(str(node.target)))
    return function_kind(node.target) if node.op in ("call_function", "call_method") else None


def _channels(traced: fx.GraphModule, node: fx.Node) -> tuple[int, int]:
    """How many there are, and their axis."""
    found = _made_by(traced, node)
    if "tensor_meta" in node.meta:
        shape = node.meta["tensor_meta"].shape
        last = found == (shape[-1], -1) and len(shape) > 2
        return (shape[-1], -1) if last else (shape[min(1, len(shape) - 1)], 1)
    if found is None:
        raise PoluError(f"cannot tell how many channels {node.name} has: pass an example input")
    return found


def _made_by(traced: fx.GraphModule, node: fx.Node) -> tuple[int, int] | None:
    operation, inputs = node.target, node.all_input_nodes
    if node.op == "call_module":
        module = traced.get_submodule(str(node.target))
        operation = type(module)
        for name in ("out_channels", "out_features", "num_features", "num_channels"):
            if hasattr(module, name):
                return int(getattr(module, name)), -1 if name == "out_features" else 1
    if _kind(traced, node) or operation in _KEEP_WIDTH:
        return _made_by(traced, inputs[0])
    if operation in (operator.add, operator.iadd, torch.add):
        return _made_by(traced, inputs[0] if inputs[0].op != "placeholder" else inputs[-1])
    return None
