"""TorchScript."""

from polu_export.formats.torchscript import load_torchscript
from polu_export.runtime.backends import require_cpu
from polu_export.runtime.backends.module import Module

OWN_THREADS = True


def load(content: bytes, threads: int, provider: str) -> Module:
    require_cpu(provider, "TorchScript")
    return Module(load_torchscript(content, "the TorchScript file")[0])
