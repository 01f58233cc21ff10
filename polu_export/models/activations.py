"""Telling which activation a module or a function is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

RECTIFIERS = ("ReLU", "ReLU6")
_FORMULAS: list[tuple[str, Callable[[Tensor], Tensor]]] = [
    ("ReLU", functional.relu),
    ("ReLU6", functional.relu6),
    ("SiLU", functional.silu),
    ("GELU", functional.gelu),
    ("GELU", partial(functional.gelu, approximate="tanh")),
    ("Hardswish", functional.hardswish),
    ("Mish", functional.mish),
]
_OTHERS = (nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU)
_NAMES = {kind.lower(): kind for kind in [*dict(_FORMULAS), *(cls.__name__ for cls in _OTHERS)]}


def module_kind(module: nn.Module) -> str | None:
    """By what it computes, since each library has classes of its own."""
    if isinstance(module, _OTHERS):
        return type(module).__name__
    if any(module.children()) or module._parameters or module._buffers:
        return None
    x = torch.linspace(-8, 8, 33).reshape(1, 33, 1, 1)
    try:
        with torch.random.fork_rng([]):
            y = type(module).forward(module, x.clone())
    except Exception:  # It takes something else than one tensor.
        return None
    if not isinstance(y, Tensor) or y.shape != x.shape or y.dtype != x.dtype:
        return None
    return next((kind for kind, f in _FORMULAS if torch.allclose(y, f(x), atol=1e-5)), None)


def function_kind(function: object) -> str | None:
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    return _NAMES.get(name.partition(".")[0].replace("_", ""))


class Calls(TorchFunctionMode):
    """The activations that one run of a network meets."""

    def __init__(self) -> None:
        super().__init__()
        self.channels: dict[nn.Module, set[tuple[int, int]]] = {}  # counts and axes, by module
        # The activations that each other module calls as functions, and its input if it has one.
        self.functions: dict[nn.Module, list[str]] = {}
        self.inputs: dict[nn.Module, Tensor] = {}
        self._running: list[nn.Module] = []
        self._inside, self._after_linear = False, False

    @classmethod
    def of(cls, model: nn.Module, example: Tensor) -> "Calls":
        calls, hooks = cls(), []
        for module in model.modules():
            enter = calls._enter if module_kind(module) else calls._enter_other
            hooks.append(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.append(module.register_forward_hook(calls._leave))
        with calls, torch.no_grad():
            model(example)
        for hook in hooks:
            hook.remove()
        return calls

    def _enter(self, module: nn.Module, inputs: tuple[Tensor, ...], _: object) -> None:
        self._running.append(module)
        axis = -1 if self._after_linear else 1
        self.channels.setdefault(module, set()).add((inputs[0].shape[axis], axis))
        self._inside = True

    def _enter_other(self, module: nn.Module, inputs: tuple[Any, ...], keywords: object) -> None:
        self._running.append(module)
        if len(inputs) == 1 and isinstance(inputs[0], Tensor) and not keywords:
            self.inputs[module] = inputs[0]

    def _leave(self, *_: object) -> None:
        self._running.pop()
        self._inside = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.linear, functional.conv1d, functional.conv2d):
            self._after_linear = func is functional.linear
        if not self._inside and (kind := function_kind(func)):
            self.functions.setdefault(self._running[-1], []).append(kind)
        return func(*args, **(kwargs or {}))
