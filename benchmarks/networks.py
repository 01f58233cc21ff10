"""Networks with random weights, for the benchmarks and the tests."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from polu_export import NIN, Architecture, PoLU
from polu_export.util.arrays import Floats


def randomize(
    model: nn.Module, seed: int = 0, exponents: tuple[float, float] = (0.25, 0.6)
) -> nn.Module:
    """Distinct exponents, biases and norms: equal or zero ones would hide faults."""
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, PoLU) and isinstance(module.raw_exponent, nn.Parameter):
                module.raw_exponent.uniform_(*exponents, generator=random)
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.1, generator=random)
                module.running_var.uniform_(0.8, 1.5, generator=random)
            if isinstance(module, nn.PReLU):
                module.weight.uniform_(-0.2, 0.5, generator=random)
            if isinstance(getattr(module, "bias", None), Tensor):
                module.bias.normal_(0, 0.1, generator=random)
    return model.eval()


def random_nin(
    seed: int = 0, spread: tuple[float, float] = (0.25, 0.6), **architecture: Any
) -> NIN:
    torch.manual_seed(seed)
    architecture.setdefault("classes", tuple(f"class{i}" for i in range(10)))
    model = NIN(Architecture(**architecture))
    return randomize(model, seed, spread)


class WherePoLU(nn.Module):
    """PoLU as people write it by hand."""

    def __init__(self, exponent: Tensor, mirrored: bool = False, axis: int = 1) -> None:
        super().__init__()
        self.exponent, self.mirrored = nn.Parameter(exponent.detach().reshape(-1, 1, 1)), mirrored
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        size = x.abs().clamp(min=1e-6) if self.training else x.abs()  # Keeps gradients finite.
        power = size ** self.exponent.reshape([-1] + [1] * (x.dim() - 1 - self.axis % x.dim()))
        return torch.where(x >= 0, x, power if self.mirrored else -power)


def replace_polus(model: nn.Module, make: Callable[[PoLU], nn.Module]) -> nn.Module:
    for name, module in list(model.named_modules()):
        if isinstance(module, PoLU):
            model.set_submodule(name, make(module).train(module.training))
    return model


def by_hand(module: PoLU) -> nn.Module:
    return WherePoLU(module.exponent, module.variant == "mirrored", module.axis)


def plain_export(network: nn.Module, inputs: Floats) -> bytes:
    example, free = (torch.tensor(inputs[:2]),), ({0: torch.export.Dim.AUTO},)
    program = torch.onnx.export(
        network,
        example,
        dynamic_shapes=free,
        input_names=["input"],
        output_names=["logits"],
        verbose=False,
    )
    return program.model_proto.SerializeToString()


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = nn.Sequential(*_normed(inputs, outputs, 3, stride), PoLU(outputs))
        self.second = nn.Sequential(*_normed(outputs, outputs, 3, 1))
        self.shortcut = nn.Sequential(*(_normed(inputs, outputs, 1, stride) if stride > 1 else ()))
        self.act = PoLU(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.second(self.first(x)) + self.shortcut(x))


def _normed(
    inputs: int, outputs: int, kernel: int, stride: int, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
    return [conv, nn.BatchNorm2d(outputs)]


def resnet18(width: int = 64, classes: int = 1000) -> nn.Module:
    torch.manual_seed(0)
    layers = [*_normed(3, width, 7, 2), PoLU(width), nn.MaxPool2d(3, 2, 1)]
    for stage in range(4):
        inputs, outputs = width * 2 ** max(stage - 1, 0), width * 2**stage
        layers += [_Residual(inputs, outputs, 2 if stage else 1), _Residual(outputs, outputs, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, classes)]
    return randomize(nn.Sequential(*layers, *head))


class _Inverted(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.layers = nn.Sequential(
            *([*_normed(inputs, wide, 1, 1), PoLU(wide)] if expansion > 1 else ()),
            *_normed(wide, wide, 3, stride, groups=wide),
            PoLU(wide),
            *_normed(wide, outputs, 1, 1),
        )
        self.adds = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.adds else self.layers(x)


def mobilenet_v2(classes: int = 1000) -> nn.Module:
    torch.manual_seed(0)
    layers, inputs = [*_normed(3, 32, 3, 2), PoLU(32)], 32
    stages = zip(
        (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1), strict=True
    )
    for outputs, blocks, stride in stages:
        for i in range(blocks):
            layers.append(_Inverted(inputs, outputs, 1 if i else stride, 6 if outputs > 16 else 1))
            inputs = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, classes)]
    return randomize(nn.Sequential(*layers, *_normed(320, 1280, 1, 1), PoLU(1280), *head))
