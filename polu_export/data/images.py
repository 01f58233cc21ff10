"""Pictures as people have them, decoded to 8-bit sRGB or refused."""

import io
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from polu_export.errors import explained
from polu_export.util.arrays import Array

Picture = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image.Image | Array

_READABLE = "apng avif bmp dib gif heic heif hif jfif jpe jpeg jpg mpo pbm pgm png pnm ppm tif tiff"
READABLE = {f".{name}" for name in f"{_READABLE} webp".split()}
# Most raw formats are TIFF files whose first image is only a thumbnail.
_RAW = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"}
_UNREADABLE = "dcm dds eps exr hdr ico j2k jp2 jxl pcx psd qoi svg tga xcf"
# What a walk takes for a picture. One that we cannot decode is then reported, not passed over.
SUFFIXES = READABLE | _RAW | {f".{name}" for name in _UNREADABLE.split()}
# Named, because Pillow hands some other formats (EPS) to external programs.
_FORMATS = ["PNG", "JPEG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF"]
_SUBFILE_TAG, _BITS_TAG, _PHOTOMETRIC_TAG, _DNG_TAG = 254, 258, 262, 50706
_IS_RAW = "it is a camera's raw file; convert it to JPEG or PNG"
# In ITU-T H.273: BT.709, unspecified, and the two of BT.601; and linear light, PQ and HLG.
_SRGB_PRIMARIES, _HDR_CURVES = (1, 2, 5, 6), (8, 16, 18)
# Where each format states those two numbers, which Pillow does not report.
_COLOUR_CODES = {
    "PNG": re.compile(rb"\0\0\0\x04cICP(.)(.)", re.S),
    "AVIF": re.compile(rb"colrnclx\0(.)\0(.)", re.S),
}
_HEAD = 2**16

with suppress(ImportError):  # An extra, since its wheels hold GPL code.
    import pillow_heif

    pillow_heif.register_heif_opener()
    _FORMATS.append("HEIF")


def read_image(picture: Picture, name: str | None = None) -> Image.Image:
    """The picture in RGB: upright, in sRGB, and on white where it is transparent."""
    path = Path(picture) if isinstance(picture, str | os.PathLike) else None
    with explained(f"cannot read {name or path or 'the picture'}"):
        if isinstance(picture, np.ndarray):
            return _to_rgb(_from_array(picture))
        if isinstance(picture, Image.Image):
            return _to_rgb(picture.copy() if picture.getexif() else picture, picture)
        if path and path.suffix.lower() in _RAW:
            raise ValueError(_IS_RAW)
        if isinstance(picture, bytes | bytearray | memoryview):
            picture = io.BytesIO(picture)
        try:
            with Image.open(picture, formats=_FORMATS) as image:
                return _to_rgb(image)
        except UnidentifiedImageError:
            advice = "; for HEIC, install polu-export[heic]" * ("HEIF" not in _FORMATS)
            raise ValueError(f"not a picture in a format that we read{advice}") from None


def _from_array(array: Array) -> Image.Image:
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.ndim < 2:
        raise ValueError(
            f"an array must be [height, width, 3] uint8, not {list(array.shape)} {array.dtype}; "
            "logits() takes batches"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _to_rgb(image: Image.Image, opened: Image.Image | None = None) -> Image.Image:
    """`opened` is the image as Pillow opened it, if `image` is a copy."""
    opened = opened or image
    info, key = opened.info, _colour_key(opened)
    _require_one_reading(opened)
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    alpha = None
    if key is not None:
        alpha = Image.fromarray(np.asarray(image) != key)
    elif image.has_transparency_data:
        alpha = image.convert("RGBA").getchannel("A")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image, opened)
    image = _to_srgb(image, info.get("icc_profile"))
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _require_one_reading(image: Image.Image) -> None:
    head = b""
    if image.format in ("TIFF", *_COLOUR_CODES) and (file := getattr(image, "fp", None)):
        file.seek(0)  # Pillow seeks to the pixels before it decodes them.
        head = file.read(_HEAD)
    tags: Any = getattr(image, "tag_v2", None)
    if tags and (_DNG_TAG in tags or tags.get(_SUBFILE_TAG, 0) & 1 or head[8:10] == b"CR"):
        raise ValueError(_IS_RAW)
    stated = image.info.get("nclx_profile", {})
    primaries, curve = stated.get("color_primaries", 1), stated.get("transfer_characteristics", 1)
    if image.format in _COLOUR_CODES and (found := _COLOUR_CODES[image.format].search(head)):
        primaries, curve = ord(found[1]), ord(found[2])
    unusual = primaries not in _SRGB_PRIMARIES or curve in _HDR_CURVES
    if unusual and not image.info.get("icc_profile"):
        raise ValueError("it has wide-gamut or HDR colour but no ICC profile; save it as sRGB")


def _colour_key(image: Image.Image) -> int | None:
    """The grey that a PNG marks as transparent, at the depths where Pillow misses it."""
    key = image.info.get("transparency")
    stored = next((tile.args for tile in getattr(image, "tile", ())), None)
    if key is not None and stored == "RGB;16B":
        raise ValueError("its 16-bit colour key cannot be matched; save it with an alpha channel")
    if key is None or not (image.mode == "L" or image.mode.startswith("I")):
        return None
    return int(key) * {"L;2": 85, "L;4": 17}.get(str(stored), 1)


def _to_8_bits(image: Image.Image, opened: Image.Image) -> Image.Image:
    """Pillow would clip deep grey at 255, not scale it."""
    if not image.mode.startswith("I;16") and (image.mode, opened.format) != ("I", "PPM"):
        raise ValueError("its float, signed or 32-bit pixels have no fixed range; use 8 or 16 bits")
    tags: Any = getattr(opened, "tag_v2", {})
    grey = np.asarray(image, np.float32) / (2 ** tags.get(_BITS_TAG, (16,))[0] - 1)
    white_is_zero = tags.get(_PHOTOMETRIC_TAG) == 0
    return Image.fromarray(np.rint(255 * (1 - grey if white_is_zero else grey)).astype(np.uint8))


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGBA")
        image = image if image.mode == "L" else image.convert("RGB")
    if profile and (transform := _transform(profile, image.mode)):
        return transform.apply(image.convert(transform.input_mode))
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(16)
def _transform(content: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB in effect or, as in browsers, of another kind of picture."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
    except OSError:
        raise ValueError("its colour profile is damaged") from None
    space = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}.get(profile.profile.xcolor_space.strip())
    if space is None or (space != mode and (space, mode) != ("RGB", "L")):
        return None
    # Without its one-pixel cache, a transform is safe to share between threads.
    transform = ImageCms.buildTransform(
        profile, ImageCms.createProfile("sRGB"), space, "RGB", flags=ImageCms.Flags.NOCACHE
    )
    colours = np.indices((16,) * 3, np.uint8).reshape(3, 64, 64).transpose(1, 2, 0) * 17
    probe = Image.fromarray(colours).convert(space)
    moved = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(moved).max() > 1 else None
