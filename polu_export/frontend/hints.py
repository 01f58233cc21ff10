"""What a user can say about a model that its file leaves open."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from polu_export.data import INTERPOLATIONS, Interpolation
from polu_export.util.options import flag, switch
from polu_ops import VARIANTS, Variant

if TYPE_CHECKING:
    from torch import nn

HUB = "hf:"


@dataclass(frozen=True)
class Hints:
    model: "str | nn.Module | None" = flag(
        "Builds your network; or FILE.py:FACTORY.", metavar="MODULE:FACTORY"
    )
    input_shape: tuple[int, ...] | None = flag(
        "One input's shape.", int, metavar="C,H,W", listed=True
    )
    mean: tuple[float, ...] | None = flag(
        "Subtracted from pixels in 0 to 1.", float, metavar="R,G,B", listed=True
    )
    std: tuple[float, ...] | None = flag("Divides them next.", float, metavar="R,G,B", listed=True)
    bgr: bool | None = flag("The network takes blue first; --mean stays in R,G,B.", bool)
    resize: int | None = flag("The shorter side, before the centre is cropped.", int, least=1)
    interpolation: Interpolation | None = flag(
        "The resizing filter.  [default: bilinear]", choices=INTERPOLATIONS
    )
    stretch: bool = switch("Resize pictures without keeping their proportions.")
    antialias: bool | None = flag("Resize as Pillow does, or else as OpenCV.  [default: on]", bool)
    classes: str | os.PathLike[str] | Sequence[str] | None = flag(
        "Class names, or a file of them.", metavar="A,B|FILE"
    )
    multi_label: bool = switch("Give each class a probability of its own.")
    regression: bool = switch("The output is numbers or features, and not classes.")
    output_key: str | int | None = flag("Which output, if the network has several.", metavar="KEY")
    weights: str | None = flag("Which weights, if the file holds several.", metavar="KEY")
    variant: Variant | None = flag("If the file does not record it.", choices=VARIANTS)
