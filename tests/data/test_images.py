"""A picture is read rightly or refused."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from polu_export import PoluError
from polu_export.data.images import read_image
from polu_export.data.sampling import FILTERS
from polu_export.data.transform import Transform
from polu_export.data.tree import list_pictures


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def deep(value):
    return Image.fromarray(np.full((4, 4), value, np.uint16))


def with_linear_grey():
    """An sRGB profile whose curves are made straight, so that 128 is half the light."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    at = profile.index(b"para")
    return profile[: at + 8] + bytes(4) + (1 << 16).to_bytes(4, "big") + profile[at + 16 :]


def with_colour_codes(kind, primaries, curve):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([primaries, curve, 0, 1]))
    content = saved(Image.new("RGB", (64, 64), (90,) * 3), kind, pnginfo=chunks, quality=100)
    if kind == "PNG":
        return content
    at = content.index(b"nclx") + 4
    return content[:at] + bytes([0, primaries, 0, curve]) + content[at + 4 :]


@pytest.mark.parametrize(
    ("content", "grey"),
    [
        (lambda: saved(deep(32896), "PNG"), 128),
        (lambda: saved(deep(32896), "TIFF"), 128),
        (lambda: saved(deep(0), "TIFF", tiffinfo={262: 0}), 255),
        (lambda: saved(deep(300), "PNG", transparency=300), 255),
        (lambda: b"P5 1 1 1023 \x03\xff", 255),
        (lambda: saved(Image.new("LA", (4, 4), (0, 0)), "PNG"), 255),
        (lambda: saved(Image.new("RGB", (64, 64), (90,) * 3), "HEIF", quality=-1), 90),
        (
            lambda: saved(
                Image.new("RGB", (4, 4), (128,) * 3), "PNG", icc_profile=with_linear_grey()
            ),
            188,
        ),
    ],
    ids=["16 bits", "tiff", "white is zero", "colour key", "10 bits", "alpha", "heic", "profile"],
)
def test_pictures_as_people_have_them(content, grey):
    np.testing.assert_allclose(np.asarray(read_image(content()), int), grey, atol=1)


@pytest.mark.parametrize(
    ("picture", "cause"),
    [
        (saved(Image.new("I", (2, 2), 7), "TIFF"), "no fixed range"),
        (saved(Image.new("F", (2, 2), 0.5), "TIFF"), "no fixed range"),
        (saved(Image.new("RGB", (2, 2)), "PNG", icc_profile=b"broken"), "profile is damaged"),
        (with_colour_codes("PNG", 9, 16), "HDR"),
        (with_colour_codes("PNG", 1, 18), "HDR"),
        (with_colour_codes("AVIF", 9, 16), "HDR"),
        (Image.open(io.BytesIO(with_colour_codes("AVIF", 12, 13))), "wide-gamut"),
        (saved(Image.new("RGB", (2, 2)), "TIFF", tiffinfo={50706: bytes([1, 4, 0, 0])}), "raw"),
        (saved(Image.new("RGB", (2, 2)), "TIFF", tiffinfo={254: 1}), "raw"),
        (np.zeros((2, 2, 3), np.int64), "uint8"),
        (b"text", "not a picture"),
    ],
    ids=range(11),
)
def test_what_has_no_one_reading_is_refused(picture, cause):
    with pytest.raises(PoluError, match=cause):
        read_image(picture)


def test_a_walk_follows_links_once_and_reports_what_is_shut(tmp_path):
    for name in ("photos", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere" / "a.png").touch()
    for name, target in (("link", "elsewhere"), ("loop", "photos"), ("gone.png", "nothing")):
        (tmp_path / "photos" / name).symlink_to(tmp_path / target)
    (_, error), (path, none) = list_pictures([tmp_path / "photos"])
    assert ("gone.png" in str(error), path.name, none) == (True, "a.png", None)


@pytest.mark.parametrize("kind", ["PNG", "AVIF"])
def test_colour_codes_that_say_srgb_change_nothing(kind):
    np.testing.assert_allclose(np.asarray(read_image(with_colour_codes(kind, 1, 13))), 90, atol=1)


def test_only_heic_needs_its_extra(tmp_path):
    for name in ("a.png", "a.heic"):
        Image.new("RGB", (64, 64)).save(tmp_path / name)
    code = (
        "import sys; sys.modules['pillow_heif'] = None;"
        "from polu_export.data.images import read_image;"
        "print(read_image('a.png').size); read_image('a.heic')"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"(64, 64)\n"
    assert b"install polu-export[heic]" in done.stderr


@pytest.mark.parametrize("name", FILTERS)
def test_without_antialiasing_pictures_are_resized_as_by_opencv(name):
    cv2, random = pytest.importorskip("cv2"), np.random.default_rng(0)
    for _ in range(30):
        before, after = random.integers(1, 90, (2, 2)).tolist()
        pixels = random.integers(0, 256, (*before, 3), np.uint8)
        theirs = cv2.resize(pixels, after[::-1], interpolation=getattr(cv2, FILTERS[name][1]))
        ours = Transform.of(tuple(after), None, True, name, antialias=False).read(pixels)
        np.testing.assert_allclose(ours.transpose(1, 2, 0).astype(int), theirs, atol=1)
