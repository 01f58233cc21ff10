"""A checkpoint as the reference for a package that already exists."""

from dataclasses import replace

from polu_export.errors import MismatchError
from polu_export.frontend.load import Model, open_source
from polu_export.frontend.source import Hints
from polu_export.frontend.trace import trace
from polu_export.package.manifest import PLAIN
from polu_export.package.read import Package
from polu_export.parity.gate import Reference
from polu_export.util.arrays import OUTPUT


def reference_from(model: Model, hints: Hints, package: Package) -> Reference:
    contract = package.manifest.contract
    source = open_source(model, replace(hints, input_shape=hints.input_shape or contract.shape))
    if source.classes and contract.classes and source.classes != contract.classes:
        raise MismatchError("the package and the checkpoint have different class names")
    traced = trace(source)
    if PLAIN in package.manifest.files:
        ours = {*traced.canonical.former_names, OUTPUT}
        for layer in package.manifest.parity.file(PLAIN).layers:
            if layer.name not in ours:
                raise MismatchError(
                    f"the package has the layer {layer.name}; the checkpoint has not"
                )
    return traced.reference
