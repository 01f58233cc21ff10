"""The builders of torch's own files, which start from the source and not from `model.onnx`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from polu_export.compiler.job import Built, Job
from polu_export.errors import PoluError
from polu_export.formats.pt2 import dump_pt2
from polu_export.formats.torchscript import dump_torchscript
from polu_export.frontend.networks.of_torch import TorchNetwork
from polu_export.frontend.networks.programs import example_for, export_program, fixed_batch
from polu_export.frontend.source import Source
from polu_export.package.artifacts import Artifact
from polu_export.package.contract import CONTRACT_KEY

_CANNOT = "cannot be made from this kind of file: pass a checkpoint"


@dataclass(kw_only=True)
class SourceJob(Job):
    source: Source


class _FromBytes(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        output: Tensor = self.network(pixels.permute(0, 3, 1, 2).contiguous() / 255)
        return output


def _module(job: SourceJob, artifact: Artifact) -> tuple[nn.Module, Tensor, dict[str, bytes]]:
    network, contract = job.source.network, job.contract
    if not isinstance(network, TorchNetwork):
        raise PoluError(f"{artifact.name} {_CANNOT}")
    example = torch.from_numpy(contract.encode(example_for(contract.shape, network.batch).numpy()))
    module = _FromBytes(network.module) if contract.dtype == "uint8" else network.module
    return module, example, {CONTRACT_KEY: contract.to_json().encode()}


def build_torchscript(job: SourceJob, artifact: Artifact) -> Built:
    return Built(dump_torchscript(*_module(job, artifact)))


def build_pt2(job: SourceJob, artifact: Artifact) -> Built:
    (module, example, notes), network = _module(job, artifact), job.source.network
    fixed = network.batch or (isinstance(network, TorchNetwork) and network.scripted)
    if fixed or fixed_batch(program := export_program(module, example, [0])):
        raise PoluError(f"{artifact.name} {_CANNOT} whose batch size is free")
    return Built(dump_pt2(program, notes))
