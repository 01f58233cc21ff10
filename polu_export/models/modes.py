"""Training and evaluation mode."""

from contextlib import suppress

from torch import nn


def set_mode(network: nn.Module, training: bool) -> nn.Module:
    """Unlike `network.train()`, this passes over exported programs, whose mode is fixed."""
    for module in network.modules():
        module.training = training
    with suppress(NotImplementedError):
        network.train(training)
    return network
