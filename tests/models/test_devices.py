import torch
from torch import nn

from polu_export.models.devices import move


class Stubborn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.constant = nn.Conv2d(3, 4, 1), torch.arange(5.0)

    def forward(self, x):
        return self.conv(x).to(x.dtype) * self.constant + torch.arange(5, device=x.device)


def test_an_exported_program_runs_on_another_device_and_in_another_precision():
    network, x = Stubborn(), torch.rand(2, 3, 5, 5)
    program = move(torch.export.export(network, (x,)).module(check_guards=False), "cpu")
    assert torch.equal(program(x), network(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(program(x), network(x))
    assert move(program, "meta")(x.to("meta")).shape == (2, 4, 5, 5)
