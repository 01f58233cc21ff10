"""A checkpoint as the reference for a package that already exists."""

from dataclasses import replace

import msgspec
import onnx
import onnx_ir as ir

from polu_export.data.synthetic import synthetic_inputs
from polu_export.errors import MismatchError, PoluError, explained
from polu_export.frontend.hints import HUB, Hints
from polu_export.frontend.readers.dispatch import read_source
from polu_export.frontend.resolve import adapt, is_same_scale, settle
from polu_export.frontend.source import Model, Source
from polu_export.frontend.trace import Traced, trace
from polu_export.graph.protos import without_bytes_input
from polu_export.package.artifacts import PLAIN
from polu_export.package.contract import Contract
from polu_export.package.manifest import Manifest
from polu_export.package.migrate import require_recorded_scale, unrecorded
from polu_export.package.read import Package
from polu_export.parity.exposed import ExposedGraph
from polu_export.parity.gate import describe_differences
from polu_export.parity.matching import match_layers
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
    if (shape := source.facts.shape or ()) != contract.shape:
        found = f"takes {list(contract.shape)}, and the checkpoint {list(shape)}"
        raise MismatchError(f"the package {found}")
    traced = trace(adapt(source), contract.dynamic_size, contract.form)
    if difference := describe_differences(
        contract, _comparable(traced.contract, manifest), "the checkpoint"
    ):
        raise MismatchError(f"the package differs from the checkpoint: {difference}")
    if PLAIN not in manifest.artifacts or traced.reference.quantized:
        return traced.reference
    recorded = [layer.name for layer in manifest.parity.file(PLAIN.name).layers]
    if recorded == [*traced.canonical.former_names, OUTPUT]:
        return traced.reference
    return replace(traced.reference, names=_matched(package, traced))


def _matched(package: Package, traced: Traced) -> dict[str, str]:
    """The same network has other names in another format, so layers are found by their values."""
    with explained(f"{PLAIN.name} does not run"):
        model = onnx.load_from_string(package.read(PLAIN.name))
        without_bytes_input(model)
        x = synthetic_inputs(traced.contract.shape)[:2]
        source = ExposedGraph(ir.to_proto(traced.canonical.model))
        return match_layers(source, ExposedGraph(model), x, only_close=True)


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


def _completed(source: Source, hints: Hints, manifest: Manifest) -> Source:
    """The package's word counts where the source has none, or where a flag replaced it."""
    contract, own, network = manifest.contract, source.facts, source.network
    recorded: dict[str, object] = {
        "shape": contract.shape,
        "transform": contract.transform,
        "classes": contract.named_classes,
        "bgr": contract.bgr,
        "task": contract.task if contract.task in ("multi-label", "features") else None,
    }
    overridden = set(manifest.source.overridden) - (set() if network.any_size else {"shape"})
    if own.task is None and contract.values != "logits":
        del recorded["task"]  # The network's own last layer settles it.
    taken = {k: v for k, v in recorded.items() if getattr(own, k) is None or k in overridden}
    if not (contract.unit_range or network.standardizes):  # It takes its source's tensors.
        taken |= {"unit_range": False, "mean": None, "std": None}
    elif contract.unit_range and not (own.unit_range or hints.mean or hints.std):
        require_recorded_scale(manifest.version)
        taken |= {"unit_range": True, "mean": contract.mean, "std": contract.std}
    return source.knowing(**taken)


def _comparable(found: Contract, manifest: Manifest) -> Contract:
    """Without the differences that lie in the spelling or in the package's age."""
    contract = manifest.contract
    same = unrecorded(manifest.version, contract, found)
    known = found.mean is not None and contract.mean is not None
    if not known or is_same_scale(found.mean, found.std, contract.mean, contract.std):
        same += ["mean", "std"]
    return msgspec.structs.replace(found, **{name: getattr(contract, name) for name in same})
