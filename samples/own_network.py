"""A hand-written PoLU network, from its own checkpoint to a verified package in `own_export/`."""

import tempfile

import torch
from torch import Tensor, nn

import polu_export


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3, padding=1)
        self.exponent = nn.Parameter(torch.linspace(0.3, 0.7, 16).reshape(16, 1, 1))
        self.head = nn.Linear(16, 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        x = torch.relu(x) - torch.relu(-x) ** self.exponent
        return self.head(x.mean((2, 3)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # Stands in for your training script.
        torch.save({"model": Net().state_dict(), "epoch": 90}, f"{folder}/own.pt")
        network = polu_export.load(f"{folder}/own.pt", Net())

    manifest = polu_export.export(
        network,
        torch.zeros(1, 3, 32, 32),
        "own_export",
        mean=[0.5],
        std=[0.25],
        classes=["cat", "dog"],
    )
    print(f"Found {manifest.variant} PoLU, and verified {', '.join(manifest.models)}")
