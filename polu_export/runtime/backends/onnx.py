"""onnxruntime."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Literal

import onnxruntime as ort

from polu_export.errors import PoluError, explained
from polu_export.package.contract import CONTRACT_KEY, Contract
from polu_export.runtime.backends import CPU
from polu_export.util.arrays import INPUT, Array
from polu_export.util.machine import usable_cores
from polu_export.util.memory import return_freed_memory, spilled

Level = Literal["none", "basic", "extended", "all"]
_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_LARGE_INPUT = 2**21  # bytes
_EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"
_CUDA, _TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
# By default, CUDA rounds the factors of float32 products to 10 bits.
_PROVIDER_OPTIONS = {_CUDA: {"use_tf32": "0"}}
# Whatever the provider, onnxruntime works out shapes on the CPU, with these operators.
_FOR_SHAPES = {
    "Add", "Cast", "Concat", "ConstantOfShape", "Div", "Equal", "Gather", "Mod", "Mul", "Range",
    "Reshape", "Shape", "Size", "Slice", "Squeeze", "Sub", "Unsqueeze", "Where",
}  # fmt: skip

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    ort.disable_telemetry_events()  # The caller may have started onnxruntime before it was set.


def find_provider(name: str) -> str:
    """The full name of an installed execution provider: `cuda` gives `CUDAExecutionProvider`."""
    installed: list[str] = ort.get_available_providers()
    for provider in installed:
        if provider.lower() in (name.lower(), f"{name.lower()}executionprovider"):
            return provider
    raise PoluError(f"the provider {name} is not installed; onnxruntime has {', '.join(installed)}")


class Session:
    def __init__(
        self,
        content: bytes,
        threads: int | None = None,
        provider: str = CPU,
        level: Level = "all",
        once: bool = False,
        weights: str | None = None,
    ) -> None:
        """With `once`, nothing is prepared or kept for later calls.

        `weights` is the folder of the model's external data.
        """
        provider, options = find_provider(provider), ort.SessionOptions()
        options.intra_op_num_threads = threads or usable_cores()
        options.graph_optimization_level = _LEVELS[level]
        options.log_severity_level = 4  # Its errors reach us as exceptions.
        options.enable_cpu_mem_arena = options.enable_mem_reuse = not once
        options.enable_mem_pattern = not once
        options.add_session_config_entry("session.disable_prepacking", str(int(once)))
        # Idle workers would otherwise spin on, and take cores from whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry(
            "session.record_ep_graph_assignment_info", str(int(provider != CPU))
        )
        # TensorRT leaves to CUDA what it cannot run.
        chain = [provider, *[_CUDA] * (provider == _TENSORRT)]
        if _CUDA in chain:
            ort.preload_dlls()  # CUDA's libraries from PyPI lie where the loader does not look.
        if weights:
            options.add_session_config_entry(_EXTERNAL_FOLDER, weights)
        providers = [(name, _PROVIDER_OPTIONS.get(name, {})) for name in chain]
        with explained(f"onnxruntime cannot load the model on {provider}"), ExitStack() as stack:
            source = stack.enter_context(spilled(content)) if once else content
            self._session: Any = ort.InferenceSession(
                source, options, providers, enable_fallback=False
            )
        if provider != CPU:
            self._require_placement(provider)
        self._once = once
        self.inputs: list[str] = [value.name for value in self._session.get_inputs()]
        self.outputs: list[str] = [value.name for value in self._session.get_outputs()]

    @property
    def output_dims(self) -> list[int]:
        """Of the first output, after its batch axis: -1 where a size is free."""
        return [n if isinstance(n, int) else -1 for n in self._session.get_outputs()[0].shape[1:]]

    def _require_placement(self, provider: str) -> None:
        if self._session.get_providers()[0] != provider:
            raise PoluError(f"{provider} is installed but did not start")
        parts = self._session.get_provider_graph_assignment_info()
        nodes = (node for part in parts if part.ep_name == CPU for node in part.get_nodes())
        on_cpu = {node.op_type for node in nodes if not node.name.startswith(f"{INPUT}@")}
        if on_cpu - _FOR_SHAPES or all(part.ep_name == CPU for part in parts):
            left = ", ".join(sorted(on_cpu - _FOR_SHAPES or on_cpu))
            raise PoluError(f"{provider} would leave {left} to the CPU")

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        if self._once and sum(x.nbytes for x in inputs.values()) > _LARGE_INPUT:
            return_freed_memory()
        return dict(zip(outputs, self._session.run(outputs, inputs), strict=True))

    def __call__(self, batch: Array) -> Array:
        """The first output for the only input, whatever their names."""
        return self.run({self.inputs[0]: batch}, self.outputs[:1])[self.outputs[0]]

    def close(self) -> None:
        self._session = None


class PackagedSession(Session):
    """It is given crops, as every back end is, even if its file takes whole pictures."""

    @cached_property
    def _contract(self) -> Contract | None:
        text = self._session.get_modelmeta().custom_metadata_map.get(CONTRACT_KEY)
        return Contract.from_json(text) if text else None

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        if self._contract and self._contract.resizes:
            inputs = {name: self._contract.framed(batch) for name, batch in inputs.items()}
        return super().run(inputs, outputs)


load = PackagedSession
