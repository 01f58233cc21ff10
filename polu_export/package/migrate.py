"""Manifests of earlier formats, as today's."""

from typing import Any

_RENAMED = {"bulk": "median", "tail": "largest", "int8_top1": "top1"}


def from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stretches pictures bilinearly, feeds them in 0 to 1 and takes outputs for logits."""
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
