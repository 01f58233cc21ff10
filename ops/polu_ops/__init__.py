"""The PoLU operator. Import the form you need; this module loads neither torch nor onnx."""

from typing import Literal, get_args

Variant = Literal["signed", "mirrored"]
VARIANTS: tuple[Variant, ...] = get_args(Variant)

DOMAIN = "polu"
OP_TYPE = "PoLU"


def negative_sign(variant: str) -> float:
    """The sign of the output for a negative input."""
    if variant not in VARIANTS:
        raise ValueError(f"variant must be 'signed' or 'mirrored', not {variant!r}")
    return -1.0 if variant == "signed" else 1.0
