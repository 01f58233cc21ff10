"""onnxruntime sessions."""

import os
from typing import Any, Literal

import onnxruntime as ort

from polu_export.errors import PoluError, explained
from polu_export.util.arrays import Runner

CPU = "CPUExecutionProvider"
Level = Literal["none", "basic", "extended", "all"]
_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def find_provider(name: str) -> str:
    """The full name of an installed execution provider: `cuda` gives `CUDAExecutionProvider`."""
    installed: list[str] = ort.get_available_providers()
    for provider in installed:
        if provider.lower() in (name.lower(), f"{name.lower()}executionprovider"):
            return provider
    raise PoluError(f"the provider {name} is not installed; onnxruntime has {', '.join(installed)}")


def open_session(
    model: bytes, threads: int | None = None, provider: str = CPU, level: Level = "all"
) -> Any:
    provider = find_provider(provider)
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.graph_optimization_level = _LEVELS[level]
    options.log_severity_level = 4  # Its errors reach us as exceptions.
    # Idle workers would otherwise spin on, and take cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if provider != CPU:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with explained(f"onnxruntime cannot load the model on {provider}"):
        session = ort.InferenceSession(model, options, providers=[provider], enable_fallback=False)
    if session.get_providers()[0] != provider:
        raise PoluError(f"{provider} is installed but did not start")
    return session


def bare_runner(
    model: bytes, threads: int | None = None, provider: str = CPU, level: Level = "all"
) -> Runner:
    """One session, given each batch as it comes."""
    session = open_session(model, threads, provider, level)
    name = session.get_inputs()[0].name
    return lambda batch: session.run(None, {name: batch})[0]
