"""torch's exported programs."""

from polu_export.formats.pt2 import load_pt2
from polu_export.runtime.backends import require_cpu
from polu_export.runtime.backends.module import Module

OWN_THREADS = True


def load(content: bytes, threads: int, provider: str) -> Module:
    require_cpu(provider, "a .pt2 file")
    return Module(load_pt2(content, "the .pt2 file")[0].module())
