"""A checkpoint as the reference for a package that already exists."""

from dataclasses import replace

import msgspec

from polu_export.errors import MismatchError, PoluError
from polu_export.frontend.hints import HUB, Hints
from polu_export.frontend.load import read_source
from polu_export.frontend.resolve import adapt, is_same_scale, settle
from polu_export.frontend.source import Model, Source
from polu_export.frontend.trace import trace
from polu_export.package.artifacts import PLAIN
from polu_export.package.contract import Contract
from polu_export.package.manifest import Manifest
from polu_export.package.read import Package
from polu_export.parity.gate import describe_differences
from polu_export.parity.reference import Reference
from polu_export.util.arrays import OUTPUT


def reference_from(model: Model, hints: Hints, package: Package) -> Reference:
    """The source, read as it was for the export unless the user says otherwise."""
    manifest, origin = package.manifest, package.manifest.source
    if model == f"{HUB}{origin.repository}":
        model = f"{model}@{origin.revision}"
    own = _read(model, hints, manifest)
    hints = replace(hints, output_key=hints.output_key or origin.output_key)
    if manifest.contract.mean and (hints.mean or hints.std):  # Either one may be left out.
        mean, std = manifest.contract.mean, manifest.contract.std
        hints = replace(hints, mean=hints.mean or mean, std=hints.std or std)
    source = settle(_completed(own, hints, manifest), hints)
    contract = manifest.contract
    if source.shape != contract.shape:
        found = f"takes {list(contract.shape)}, and the checkpoint {list(source.shape or ())}"
        raise MismatchError(f"the package {found}")
    traced = trace(adapt(source), contract.dynamic_size)
    if difference := describe_differences(
        contract, _comparable(traced.contract, manifest), "the checkpoint"
    ):
        raise MismatchError(f"the package differs from the checkpoint: {difference}")
    if PLAIN in manifest.artifacts:
        ours = {*traced.canonical.former_names, OUTPUT}
        for layer in manifest.parity.file(PLAIN.name).layers:
            if layer.name not in ours:
                raise MismatchError(
                    f"the package has the layer {layer.name}; the checkpoint has not"
                )
    return traced.reference


def _read(model: Model, hints: Hints, manifest: Manifest) -> Source:
    """A file that needs no choice of weights may well be another one than was exported."""
    try:
        return read_source(model, hints)
    except PoluError:
        origin = manifest.source
        recorded = replace(
            hints, weights=hints.weights or origin.weights, variant=hints.variant or origin.variant
        )
        if recorded == hints:
            raise
        return read_source(model, recorded)


def _completed(own: Source, hints: Hints, manifest: Manifest) -> Source:
    """The package's word counts where the source has none, or where a flag replaced it."""
    contract = manifest.contract
    recorded = {
        "shape": contract.shape,
        "transform": contract.transform,
        "classes": contract.named_classes,
        "task": contract.task if contract.task in ("multi-label", "features") else None,
    }
    overridden = set(manifest.source.overridden) - (set() if own.any_size else {"shape"})
    if own.task is None and contract.values != "logits":
        del recorded["task"]  # The network's own last layer settles it.
    taken = {k: v for k, v in recorded.items() if getattr(own, k) is None or k in overridden}
    own = replace(own, **taken)  # type: ignore[arg-type]
    if own.unit_range or not contract.unit_range or hints.mean or hints.std:
        return own
    if manifest.version == 1:
        raise PoluError("this package does not record its --mean and --std: pass them again")
    return replace(own, unit_range=True, mean=contract.mean, std=contract.std)


def _comparable(found: Contract, manifest: Manifest) -> Contract:
    """Without the differences that lie in the spelling, the files' form or the package's age."""
    contract = manifest.contract
    same = ["dtype", "assumed_range"]
    known = found.mean is not None and contract.mean is not None
    if not known or is_same_scale(found.mean, found.std, contract.mean, contract.std):
        same += ["mean", "std"]
    if manifest.version == 1:
        same += ["task", "values", "transform", "class_ids"]
        same += ["classes"] * (found.task == "binary" or contract.classes is None)
    return msgspec.structs.replace(found, **{name: getattr(contract, name) for name in same})
