"""What earlier formats left unsaid or said otherwise. No other module knows of them."""

from typing import Any

from polu_export.errors import PoluError
from polu_export.package.contract import Contract

_RENAMED = {"bulk": "median", "tail": "largest", "int8_top1": "top1"}


def manifest_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stretches pictures bilinearly, feeds them in 0 to 1 and takes outputs for logits."""
    if fields["version"] > 1:
        return fields
    contract, int8 = fields["contract"], fields.pop("int8")
    channels, *size = contract["shape"]
    contract["output_shape"] = [contract.pop("class_count")]
    contract["assumed_range"] = not contract["unit_range"]
    if len(size) == 2 and channels in (1, 3):
        contract["transform"] = {"crop": size, "resize": size, "stretch": True}
    resized = fields["architecture"] and fields["architecture"]["size"] != size
    return fields | {
        "source": {"overridden": ["transform", *["shape"] * bool(resized)]},
        "accuracy": {"int8": _renamed(int8)} if int8 else {},
        "parity": _renamed(fields["parity"]),
    }


def _renamed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_RENAMED.get(key, key): _renamed(item) for key, item in value.items()}
    return [_renamed(item) for item in value] if isinstance(value, list) else value


def unrecorded(version: int, contract: Contract, found: Contract) -> list[str]:
    """The fields in which a package's `contract` may differ, by its age, from its source's."""
    fields = []
    if version < 3:  # It did not read an ONNX file's metadata, or know pictures of two axes.
        fields += ["classes"] * (contract.classes is None) + ["bgr"] * (not contract.unit_range)
        fields += ["transform"] * (contract.transform is None)
    if version == 1:
        fields += ["assumed_range", "task", "values", "transform", "class_ids"]
        fields += ["classes"] * (found.task == "binary")
    return fields


def require_recorded_scale(version: int) -> None:
    if version == 1:
        raise PoluError("this package does not record its --mean and --std: pass them again")


def scales_its_input(model: Any) -> bool:
    """An ONNX file of format 1 holds no contract, but it does name its preprocessing."""
    ours = model.producer_name == "polu-export"
    return ours and any(t.name.startswith("preprocess.") for t in model.graph.initializer)


def architecture_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no `stretch`, since it always stretched."""
    return {"stretch": True} | fields


def run_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A run's settings. Before format 3, a NIN's architecture stood beside the start."""
    if "architecture" not in fields:
        return fields
    own, start = fields.pop("architecture"), fields.pop("start", None)
    start = start | {"type": "Transfer"} if start else {"type": "NewNin"}
    return {"validation": "drawn", "balance": False, **fields} | {
        "recipe": fields.get("recipe") or {"sgd": "paper"}.get(fields["optimizer"], "short"),
        "start": start | {"architecture": own and architecture_fields(own)},
    }
