"""A picture is read rightly or refused."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from polu_export import PoluError
from polu_export.data.images import read_image
from polu_export.data.tree import find_pictures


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
        (np.zeros((2, 2, 3), np.int64), "uint8"),
        (b"text", "not a picture"),
    ],
    ids=range(5),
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
    (_, error), (path, none) = find_pictures([tmp_path / "photos"])
    assert ("gone.png" in str(error), path.name, none) == (True, "a.png", None)
