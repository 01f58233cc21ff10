"""Checking a package where it will serve."""

import os
from collections.abc import Callable, Sequence

from polu_export.data.open import open_dataset
from polu_export.errors import PoluError
from polu_export.package.manifest import INT8, PLAIN
from polu_export.package.read import Package, open_package
from polu_export.package.results import Report
from polu_export.parity.gate import REAL_IMAGES, Gate, Reference, make_real
from polu_export.parity.golden import load_golden, make_golden
from polu_export.parity.layers import graph_reference
from polu_export.runtime.engine import Engine
from polu_export.runtime.session import CPU, Level, find_provider


def check_package(
    folder: str | os.PathLike[str],
    *,
    against: Callable[[Package], Reference] | None = None,
    data: str | os.PathLike[str] | None = None,
    files: Sequence[str] = (),
    provider: str = CPU,
    threads: int | None = None,
    level: Level = "all",
) -> Report:
    """Verify every checksum, then put each model file (or each of `files`) through the gate."""
    package, provider = open_package(folder), find_provider(provider)
    manifest = package.manifest
    paths = {name: package.path(name) for name in manifest.files}
    goldens = {
        name: load_golden(package, name) for name in map(package.model, files or manifest.models)
    }
    if data is not None and against is None and PLAIN not in paths:
        raise PoluError(f"without {PLAIN}, nothing says what --data should give: pass --against")
    dataset = None if data is None else open_dataset(data, "test", or_other=True)

    reference = against(package) if against else _own_reference(package)
    if against:
        fresh = make_golden(reference.run, next(iter(goldens.values())).inputs)
        goldens = {name: golden if name == INT8 else fresh for name, golden in goldens.items()}
    real = dataset and make_real(reference.run, dataset.sample(REAL_IMAGES), manifest.contract)
    layers = manifest.parity.file(INT8).layers if INT8 in paths else ()
    allowances = {layer.name: layer.limit for layer in layers}
    gate = Gate(reference, real or None, manifest.int8, allowances, provider, threads, level)
    results = tuple(gate.verify(paths[name], golden) for name, golden in goldens.items())
    return Report(reference.name, provider, results)


def _own_reference(package: Package) -> Reference:
    """With no checkpoint, the golden logits vouch for `model.onnx`, and it for the others."""
    content = package.path(PLAIN).read_bytes() if PLAIN in package.manifest.files else b""
    # Neither is opened until it is called, which only ONNX files and `data` do.
    return Reference("golden data", Engine(content, level="none"), graph_reference(content))
