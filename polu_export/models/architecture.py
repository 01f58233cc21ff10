"""Everything needed to rebuild a network, as plain data."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from polu_export.data import Interpolation
from polu_export.data.transform import Transform
from polu_export.models import Activation, Exponents, Preprocessing
from polu_export.package.migrate import architecture_fields
from polu_ops import Variant

MAX_SIDE = 1024
MAX_ZCA_PIXELS = 64 * 64  # The matrix has (3 * pixels)^2 entries: 600 MB at this size.
Side = Annotated[int, Meta(ge=8, le=MAX_SIDE)]


class Architecture(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    classes: Annotated[tuple[str, ...], Meta(min_length=2, max_length=100_000)]
    size: tuple[Side, Side] = (32, 32)
    width: Annotated[float, Meta(gt=0, le=8)] = 1.0
    activation: Activation = "polu"
    variant: Variant = "signed"
    exponents: Exponents = "channel"
    exponent: Annotated[float, Meta(ge=2**-10, le=16)] = 0.5
    max_slope: Annotated[float, Meta(gt=0)] | None = 4.0
    scale: Annotated[float, Meta(gt=0, le=1e6)] | None = None  # the s of PoLU(s x) / s
    learns_scale: bool = False
    batch_norm: bool = False
    whole_windows: bool = False  # whether pools leave out a last window that overhangs
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.5
    preprocessing: Preprocessing = "standardize"
    # How pictures were brought to `size` for training.
    resize: int | None = None
    interpolation: Interpolation = "bilinear"
    stretch: bool = False
    antialias: bool = True

    @property
    def transform(self) -> Transform:
        return Transform.of(
            self.size, self.resize, self.stretch, self.interpolation, antialias=self.antialias
        )

    @property
    def whitens(self) -> bool:
        """ZCA's matrix ties the network to its size."""
        return self.preprocessing in ("zca", "pixel-zca")

    def __post_init__(self) -> None:
        if self.whitens and self.size[0] * self.size[1] > MAX_ZCA_PIXELS:
            raise ValueError("ZCA is limited to 64x64 images: choose another --preprocessing")


def read_architecture(fields: dict[str, Any]) -> Architecture:
    return msgspec.convert(architecture_fields(fields), Architecture)
