"""How a picture of any shape becomes one of a network's size."""

from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from polu_export.data import Interpolation
from polu_export.data.images import Picture, read_image
from polu_export.data.sampling import FILTERS, sample
from polu_export.errors import PoluError

Pixels = NDArray[np.uint8]  # [3, height, width], or a batch of those
Size = tuple[int, int]  # height, width
_Side = Annotated[int, msgspec.Meta(ge=1)]
MAX_RESIZE = 8192
MAX_RESIZED_PIXELS = 2**27


class Transform(msgspec.Struct, frozen=True, kw_only=True):
    """Resize, then crop the centre."""

    crop: tuple[_Side, _Side]
    # The picture keeps its proportions and just covers this size or, with `stretch`, takes it.
    resize: tuple[_Side, _Side]
    stretch: bool = False
    interpolation: Interpolation = "bilinear"
    # Where half a margin is no whole number: transformers rounds down, and torchvision to even.
    round_down: bool = False
    antialias: bool = True  # Pillow widens its filter as a picture shrinks, and OpenCV does not.

    def __post_init__(self) -> None:
        if not self.antialias and self.interpolation not in FILTERS:
            raise PoluError(f"--no-antialias takes only the filters {', '.join(FILTERS)}")

    @classmethod
    def of(
        cls,
        crop: Size,
        side: int | None = None,
        stretch: bool = False,
        interpolation: Interpolation = "bilinear",
        round_down: bool = False,
        antialias: bool = True,
    ) -> "Transform":
        """`side` is the shorter side after resizing; by default, the crop's."""
        side = side or min(crop)
        if not min(crop) <= side <= max(MAX_RESIZE, min(crop)):
            raise PoluError(f"--resize must be {min(crop)} to {MAX_RESIZE}, not {side}")
        height, width = (length * side // min(crop) for length in crop)
        return cls(
            crop=crop,
            resize=(height, width),
            stretch=stretch,
            interpolation=interpolation,
            round_down=round_down,
            antialias=antialias,
        )

    @property
    def chunk(self) -> int:
        """How many pictures to hold at a time: about 32 CIFAR images' worth."""
        return max(1, 2**15 // (self.crop[0] * self.crop[1]))

    def read(self, picture: Picture, name: str | None = None) -> Pixels:
        image = read_image(picture, name)
        height, width = self.resize
        if not self.stretch:
            height, width = (
                max(height, width * image.height // image.width),
                max(width, height * image.width // image.height),
            )
        if height * width > MAX_RESIZED_PIXELS:
            raise PoluError(f"{name or 'the picture'} is too thin to resize: {image.size}")
        window = self.window((height, width))
        if image.size != (width, height) and not self.antialias:
            pixels = sample(np.asarray(image), (height, width), window, self.interpolation)
            return pixels.transpose(2, 0, 1)
        # Pillow rounds after each axis, and its releases differ in their order. This is 13's.
        lower, narrower = image.height - height, image.width - width
        half = (image.width, height) if lower > max(0, 2 * narrower) else (width, image.height)
        for size in (half, (width, height)):
            if image.size != size:
                image = image.resize(size, Image.Resampling[self.interpolation.upper()])
        return np.asarray(image)[window].transpose(2, 0, 1)

    def window(self, size: Size) -> tuple[slice, slice]:
        """The rows and columns that the crop keeps of a picture that has been resized."""
        (rows, columns), halve = self.crop, int if self.round_down else round
        top, left = halve((size[0] - rows) / 2), halve((size[1] - columns) / 2)
        return slice(top, top + rows), slice(left, left + columns)

    def describe(self) -> str:
        resize, crop = ("x".join(map(str, size)) for size in (self.resize, self.crop))
        method = self.interpolation + ", no antialiasing" * (not self.antialias)
        if not self.stretch:
            return f"resized ({method}) to cover {resize}, centre {crop} cropped"
        cropped = "" if self.resize == self.crop else f", centre {crop} cropped"
        return f"stretched ({method}) to {resize}{cropped}"


def to_unit_range(pixels: Pixels) -> NDArray[np.float32]:
    return np.divide(pixels, 255, dtype=np.float32, order="C")
