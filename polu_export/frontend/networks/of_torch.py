"""A network that is a torch module."""

import io
from dataclasses import dataclass, replace
from typing import Any, Self

import onnx
import torch
from torch import nn

from polu_export.frontend.facts import Facts
from polu_export.frontend.networks import Graph, Network, torch_ends
from polu_export.frontend.networks.of_onnx import OnnxNetwork
from polu_export.frontend.networks.programs import example_for, program_graph
from polu_export.frontend.passes import OPSET
from polu_export.models.architecture import Architecture
from polu_export.models.nin import NIN
from polu_export.runtime.backends import require_cpu
from polu_export.runtime.backends.module import Module
from polu_export.runtime.backends.onnx import Level
from polu_export.util.arrays import INPUT, OUTPUT, Runner


@dataclass(frozen=True)
class TorchNetwork(Network):
    module: nn.Module
    name = "torch"

    @property
    def architecture(self) -> Architecture | None:
        return self.module.architecture if isinstance(self.module, NIN) else None

    @property
    def scripted(self) -> bool:
        return any(isinstance(part, torch.jit.ScriptModule) for part in self.module.modules())

    def runner(self, threads: int, provider: str, level: Level) -> Runner:
        require_cpu(provider, "a torch network")
        module = Module(self.module)
        return lambda x: module.run({INPUT: x}, [OUTPUT])[OUTPUT]

    def adapted(self, facts: Facts) -> tuple[Self, bool]:
        if self.architecture:
            return self, True
        return replace(self, module=torch_ends.adapt(self.module, self, facts)), True

    @torch.no_grad()
    def graph(self, shape: tuple[int, ...], dynamic_size: bool) -> Graph:
        if not self.scripted:
            return program_graph(self.module, shape, self.batch, dynamic_size)
        # Only the older exporter reads TorchScript.
        buffer: Any = io.BytesIO()
        example = example_for(shape, self.batch)
        free = {0: "batch"} | ({2: "height", 3: "width"} if len(shape) == 3 else {})
        torch.onnx.export(
            torch.jit.trace(self.module.eval(), example, check_trace=False, strict=False),
            (example,),
            buffer,
            dynamo=False,
            opset_version=OPSET,
            input_names=["x"],
            dynamic_axes={"x": free},
        )
        exported = OnnxNetwork(onnx.load_from_string(buffer.getvalue()), batch=self.batch)
        return exported.graph(shape, dynamic_size)
