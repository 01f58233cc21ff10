import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import polu_export
from polu_export import PoluError, Predictor
from polu_export.data.images import read_image
from tests.helpers import CLASSES, picture

RANDOM = np.random.default_rng(0)
BATCH = RANDOM.integers(0, 256, (37, 3, 16, 16), np.uint8)


@pytest.mark.parametrize("file", [None, "onnx", "torchscript", "model.pt2"])
def test_logits_match_torch(package, model, file):
    predictor = Predictor(package, file)
    expected = model(torch.tensor(BATCH / 255, dtype=torch.float32)).detach().numpy()
    assert np.median(np.abs(predictor.logits(BATCH) - expected).max(1)) < 1e-5
    assert predictor.file == {None: "model.fast.onnx"}.get(file, predictor.file)
    assert predictor.logits(BATCH[:0]).shape == (0, 3)


def test_many_threads_get_their_own_answers(package):
    predictor = Predictor(package, "int8", threads=3)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda i: predictor.logits(BATCH[i:]), range(37)))
    expected = Predictor(package, "int8", threads=1).logits(BATCH)
    for i, answer in enumerate(answers):
        np.testing.assert_allclose(answer, expected[i:], atol=1e-5)


@pytest.mark.parametrize(
    "batch",
    [
        BATCH.astype(np.float32),
        BATCH.transpose(0, 2, 3, 1),
        BATCH[0],
        BATCH.astype(int),
        BATCH * np.nan,
    ],
    ids=["0 to 255", "channels last", "no batch axis", "integers", "NaN"],
)
def test_wrong_arrays_are_refused(package, batch):
    with pytest.raises(PoluError, match="expected"):
        Predictor(package).logits(batch)


def test_a_path_an_image_and_an_array_agree(package, tmp_path):
    image, predictor = picture(0, RANDOM, 40), Predictor(package)
    image.save(tmp_path / "a.png")
    found = predictor.predict(tmp_path / "a.png", top=9)
    assert found == predictor.predict(image, top=3) == predictor.predict(np.asarray(image), top=3)
    assert sorted(p.label for p in found) == list(CLASSES)
    assert sum(p.probability for p in found) == pytest.approx(1)
    assert found[0].probability >= found[1].probability >= found[2].probability


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return np.asarray(read_image(buffer)).transpose(2, 0, 1)


def test_modes_and_rotation_give_the_same_pixels():
    grey = Image.fromarray(RANDOM.integers(0, 256, (6, 9), np.uint8))
    colour = Image.fromarray(RANDOM.integers(0, 256, (6, 9, 3), np.uint8))
    expected = np.asarray(colour).transpose(2, 0, 1)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for pixels in (
        saved(grey, "PNG"),
        saved(deep, "PNG"),
        saved(deep, "TIFF"),
        saved(grey.convert("LA"), "PNG"),
    ):
        assert (pixels == np.asarray(grey)).all()
    exif = Image.Exif()
    exif[0x0112] = 6
    for pixels in (
        saved(colour.convert("RGBA"), "PNG"),
        saved(colour.convert("CMYK"), "TIFF"),
        saved(colour.quantize(256), "GIF"),
        saved(colour.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif),
    ):
        np.testing.assert_array_equal(pixels, expected)
    colour.putalpha(0)
    assert (saved(colour, "PNG") == 255).all()


def test_one_bad_file_does_not_lose_the_rest(cli, package, tmp_path):
    (tmp_path / "deep").mkdir()
    picture(0, RANDOM).save(tmp_path / "a.JPG")
    picture(1, RANDOM).save(tmp_path / "deep" / "c.png")
    (tmp_path / "b.png").write_bytes((tmp_path / "deep" / "c.png").read_bytes()[:200])
    (tmp_path / "notes.txt").write_text("stray")
    (tmp_path / "._a.JPG").write_text("stray")
    result = cli("predict", package, tmp_path, tmp_path / "none.png", "--json")
    assert result.code == 2
    assert ["predictions" in record for record in json.loads(result.out)] == [
        True,
        False,
        True,
        False,
    ]
    assert result.err.count("\n") == 2


def test_class_names_stay_text(cli, checkpoint, tmp_path):
    names, package_copy = (
        ["=cmd()", "<script>alert(1)</script>", "\x1b[2Jé\n[bold]"],
        tmp_path / "p",
    )
    polu_export.export(checkpoint, out_dir=package_copy, classes=names)
    picture(0, RANDOM).save(image := tmp_path / "a.png")
    predict = ("predict", package_copy, image, "--top", 3)
    assert {p["label"] for p in json.loads(cli(*predict, "--json").out)[0]["predictions"]} == set(
        names
    )
    labels = {row["label"] for row in csv.DictReader(io.StringIO(cli(*predict, "--csv").out))}
    assert labels == {"'=cmd()", names[1], r"\x1b[2Jé\n[bold]"}
    for out in (cli(*predict).out, cli("inspect", package_copy).out):
        assert r"\x1b[2Jé\n[bold]" in out
    cli("check", package_copy, "--file", "fast", "--html", page := tmp_path / "page.html")
    assert "&lt;script&gt;" in page.read_text()
    assert "<script" not in page.read_text()
