"""Pictures as people have them, to RGB arrays of a model's input size."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from polu_export.errors import PoluError, explained

Pixels = NDArray[np.uint8]
Size = tuple[int, int]  # height, width
Picture = str | os.PathLike[str] | BinaryIO | Image.Image

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg",
     ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)  # fmt: skip
# Named, because Pillow hands some other formats (EPS) to external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF")

# Pillow still refuses pictures past twice the size of this warning, which is our stated limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)


def is_hidden(name: str) -> bool:
    """Whether this is something that a tool left behind, such as `.DS_Store` or `__MACOSX`."""
    return name.startswith((".", "__"))


def find_images(folder: Path) -> list[Path]:
    """Every picture below `folder`, in a stable order."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        found += (path for path in paths if path.suffix.lower() in SUFFIXES)
    return found


def read_image(picture: Picture, size: Size | None = None, name: str | None = None) -> Pixels:
    """Decode to `[3, height, width]`: upright, on white where transparent, resized to `size`."""
    with explained(f"cannot read {name or picture}"):
        if isinstance(picture, Image.Image):
            return _pixels(picture, size)
        try:
            with Image.open(picture, formats=_FORMATS) as image:
                if size:  # A JPEG decodes several times faster at a fraction of its size.
                    image.draft(None, (8 * max(size),) * 2)
                return _pixels(image, size)
        except IsADirectoryError:
            raise PoluError(f"{picture} holds no pictures") from None
        except UnidentifiedImageError:
            raise PoluError(f"cannot read {name or picture}: not a picture") from None


def _pixels(image: Image.Image, size: Size | None) -> Pixels:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, not scale it.
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if size is not None:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image).transpose(2, 0, 1)


def to_input(pixels: Pixels) -> NDArray[np.float32]:
    """Bytes to the 0 to 1 range that every model takes."""
    return np.divide(pixels, 255, dtype=np.float32, order="C")


def batch_size(size: Size) -> int:
    """How many images to hold at a time: about 256 CIFAR images' worth."""
    return max(8, 2**18 // (size[0] * size[1]))


def expand_folders(paths: Iterable[Path]) -> list[Path]:
    """Each folder gives way to its pictures. One with none stays, to be reported as unreadable."""
    return [found for path in paths for found in (path.is_dir() and find_images(path)) or [path]]
