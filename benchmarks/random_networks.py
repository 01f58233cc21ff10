"""Small random networks, with the orders of layers and the scales that make rounding show."""

import numpy as np
import torch
from torch import nn

from polu_export import PoLU

_PLAIN = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish)
_PLAIN += (nn.Hardswish, nn.Hardsigmoid, nn.Sigmoid, nn.Tanh, nn.Softplus)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x.mean((2, 3), keepdim=True)).sigmoid()


def random_network(seed):
    """A network and a batch for it."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def activation(channels):
        if random.random() < 0.6:
            return pick(*_PLAIN, lambda: nn.PReLU(channels))()
        layer = PoLU(pick(channels, 1), variant=pick("signed", "signed", "mirrored"))
        layer.raw_exponent.data.uniform_(0.2, 1.1)
        return layer

    def convolution(inputs, outputs, stride=1):
        kernel, groups = pick(1, 3, 3, 5), pick(1, 1, int(np.gcd(inputs, outputs)))
        dilation = pick(1, 1, 2)
        layer = nn.Conv2d(
            inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups
        )
        gain = pick(1, 1, 1, 1e-3, 10)
        layer.weight.data *= gain
        layer.bias.data = gain * layer.bias.data + pick(0, 0, 0, 0, -4, -9, 5)
        return layer

    def norm(channels):
        """With the statistics of what reaches it, as after training."""
        layer, x = nn.BatchNorm2d(channels, momentum=None), network(example).detach()
        layer(x)
        return layer.eval()

    def pool():
        kind, size = pick(nn.MaxPool2d, nn.AvgPool2d), pick(2, 3)
        return kind(size, 2, pick(0, 1), ceil_mode=pick(False, True))

    channels = pick(1, 3, 3)
    example = torch.rand(8, channels, *random.integers(8, 21, 2).tolist())
    network = nn.Sequential()
    for _ in range(random.integers(1, 4)):
        network.append(convolution(channels, channels := pick(3, 4, 8, 16, 33), pick(1, 1, 2)))
        for part in random.permutation(["activation", "norm", "pool", "residual", "gate"]):
            if part == "activation":
                network.append(activation(channels))
            elif random.random() < 0.65:
                continue
            elif part == "norm":
                network.append(norm(channels))
            elif part == "pool" and min(network(example).shape[2:]) >= 3:
                network.append(pool())
            elif part == "residual":
                network.append(Residual(convolution(channels, channels), activation(channels)))
            elif part == "gate":
                network.append(Gate(nn.Conv2d(channels, channels, 1)))
    network.extend(
        [pick(nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(1), nn.Identity()), nn.Flatten()]
    )
    if random.random() < 0.3:
        network.extend([nn.Linear(network(example).shape[1], 12), activation(12)])
    network.append(nn.Linear(network(example).shape[1], pick(1, 2, 10)))
    return network.append(pick(nn.Identity(), nn.Identity(), nn.Sigmoid())).eval(), example
