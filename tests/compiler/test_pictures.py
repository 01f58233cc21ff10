"""Resizing in C and in ONNX, held to `Transform.read`, which is held to Pillow."""

import ctypes
import json
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import onnxruntime as ort
import pytest
import torch
from PIL import Image
from torch import nn

import polu_export
from polu_export import MismatchError, PoluError, Predictor
from polu_export.compiler import inputs
from polu_export.compiler.job import Job
from polu_export.compiler.native.linking import source
from polu_export.compiler.native.toolchain import Zig
from polu_export.data import INTERPOLATIONS
from polu_export.data.open import DataSource
from polu_export.data.sampling import FILTERS
from polu_export.data.transform import MAX_RESIZED_PIXELS, Transform
from polu_export.package.contract import Contract
from polu_export.package.targets import host_target
from polu_export.runtime.backends.native import Library
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.backends.program import require
from tests.helpers import UNIT, parse, picture

METHODS = [(name, True) for name in INTERPOLATIONS] + [(name, False) for name in FILTERS]
HARNESS = """
#include "on_posix.h"
#include "cpu.h"
#include "picture.h"
static void load(void) {}
void polu_end(void) {}
int test(const int *n, const uint8_t *rgb, uint8_t *to) {
    struct transform t = {{n[0], n[1]}, {n[2], n[3]}, n[4], n[5], n[6], n[7], n[8]};
    return resize(&t, (struct picture){rgb, {n[9], n[10]}, n[11]}, to);
}
"""


def random_transform(random, name, antialias):
    crop = random.integers(1, 24, 2)
    resize = crop + random.integers(0, 8, 2) * random.integers(2)
    stretch, round_down = map(bool, random.integers(2, size=2))
    sizes = {"crop": tuple(crop.tolist()), "resize": tuple(resize.tolist())}
    choices = {"stretch": stretch, "round_down": round_down, "antialias": antialias}
    return Transform(**sizes, **choices, interpolation=name)


def random_picture(random, transform):
    """Of any size from one pixel, or a multiple of the network's. Some are only black and white."""
    sizes = np.exp(random.uniform(0, 6, 2)).astype(int), random.integers(1, 4, 2) * transform.resize
    pixels = random.integers(0, 256, (*sizes[random.random() < 0.25], 3), np.uint8)
    return pixels if random.random() < 0.7 else pixels // 128 * 255


@pytest.fixture(scope="module")
def resize_in_c(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resize")
    for name in ("on_posix.h", "cpu.h", "picture.h"):
        (folder / name).write_text(source(name))
    (folder / "test.c").write_text(HARNESS)
    codes = ["-DPOLU_OK=0", "-DPOLU_NO_MEMORY=3", "-DPOLU_THIN_PICTURE=5"]
    Zig(host_target(), folder)("-O3", "-s", "-shared", *codes, "test.c", "-o", "test.so")
    library = ctypes.CDLL(str(folder / "test.so"))

    def resize(t, pixels):
        method = t.stretch, INTERPOLATIONS.index(t.interpolation), t.round_down, t.antialias
        sizes = *pixels.shape[:2], pixels.strides[0]
        numbers = np.array([*t.crop, *t.resize, *method, MAX_RESIZED_PIXELS, *sizes], np.intc)
        crop = np.empty((*t.crop, 3), np.uint8)
        assert not library.test(*(ctypes.c_void_p(x.ctypes.data) for x in (numbers, pixels, crop)))
        return crop.transpose(2, 0, 1)

    return resize


@pytest.mark.parametrize(("name", "antialias"), METHODS)
def test_c_resizes_to_the_byte(resize_in_c, name, antialias):
    random = np.random.default_rng(0)
    for _ in range(150):
        transform = random_transform(random, name, antialias)
        pixels = random_picture(random, transform)
        spaced = np.pad(pixels, ((0, 0), (0, random.integers(3)), (0, 0)))[:, : pixels.shape[1]]
        found = resize_in_c(transform, spaced)
        assert (found == transform.read(pixels)).all(), (transform, pixels.shape)


@pytest.mark.parametrize("name", INTERPOLATIONS)
def test_our_two_passes_are_pillows_one_call(name):
    random = np.random.default_rng(1)
    for _ in range(40):
        size = tuple(random.integers(1, 40, 2).tolist())
        transform = Transform.of(size, stretch=True, interpolation=name)
        image = Image.fromarray(random_picture(random, transform))
        expected = image.resize(size[::-1], Image.Resampling[name.upper()])
        assert (transform.read(image).transpose(1, 2, 0) == expected).all()


def resizing_graph(transform, colours=3):
    shape = (colours, *transform.crop)
    model = parse("y = Identity(x)", shape)
    fields = {"dtype": "uint8", "resizes": True, "unit_range": True, "task": "features"}
    contract = Contract(shape=shape, output_shape=shape, transform=transform, **fields)
    return Session(Job(model, contract).finish(model), 1), contract


@pytest.mark.parametrize(("name", "antialias"), METHODS)
def test_onnx_resizes_to_within_one_grey_level(name, antialias):
    random, errors = np.random.default_rng(2), []
    for colours in (3, 3, 3, 1):
        transform = random_transform(random, name, antialias)
        session, contract = resizing_graph(transform, colours)
        for _ in range(15):
            batch = np.stack([pixels := random_picture(random, transform), ~pixels])
            expected = contract.from_pixels(np.stack([transform.read(x) for x in batch]))
            found = contract.encode(session(batch))
            errors += np.abs(found.astype(int) - expected).ravel().tolist()
        assert (contract.encode(session(contract.framed(expected))) == expected).all()
    assert max(errors) <= 1
    assert np.mean(errors) < 0.02


def test_onnx_refuses_a_picture_that_resizing_would_make_huge():
    with pytest.raises(Exception, match="too thin"):
        resizing_graph(Transform.of((256, 256)))[0](np.zeros((1, 60000, 1, 3), np.uint8))


def test_a_package_of_pictures(checkpoint, data, cli, tmp_path):
    flags = {"int8": True, "fp16": True, "torchscript": True, "triton": True, "data": data}
    flags |= {"input": "picture", "resize": 21, "interpolation": "bicubic", "max_drop": 100}
    manifest = polu_export.export(checkpoint, out_dir=(folder := tmp_path / "p"), **flags)
    photo = np.asarray(picture(0, np.random.default_rng(0), 90))[:50]
    for name in manifest.models:
        predictor = Predictor(folder, name)
        expected = predictor.embed(photo)
        assert (predictor.logits(photo[None]) == expected).all()
        if name.endswith(".onnx"):
            (found,) = ort.InferenceSession(folder / name).run(None, {"input": photo[None]})
            np.testing.assert_allclose(found[0], expected, atol=0.02)
    with pytest.raises(PoluError, match="pictures of any size"):
        predictor.logits(np.zeros((1, 3, 16, 16), np.float32))
    golden = np.load(folder / "golden.npz")
    found = Session((folder / "model.onnx").read_bytes())(golden["input"])
    np.testing.assert_allclose(found, golden["logits"], atol=1e-3)
    assert "dims: [-1, -1, 3]" in (folder / "triton/fast/config.pbtxt").read_text()
    assert polu_export.check(folder, data=data).passed
    assert polu_export.check(folder, checkpoint, files=["onnx"]).passed
    assert cli("inspect", folder).code == 0
    again = polu_export.export(folder / "model.onnx", out_dir=tmp_path / "again")
    assert again.contract == msgspec.structs.replace(
        manifest.contract, dtype="float32", resizes=False
    )

    snippet = (folder / "README.md").read_text().split("```")[1].removeprefix("python")
    printed = subprocess.check_output([sys.executable, "-c", snippet, "example.png"], cwd=folder)
    answer, (label, probability) = (
        json.loads((folder / "example.json").read_text()),
        printed.split(),
    )
    assert (label.decode(), float(probability)) == (
        answer["label"],
        pytest.approx(answer["probability"], abs=0.01),
    )


def test_the_example_is_what_predict_gives(package):
    answer, predictor = json.loads((package / "example.json").read_text()), Predictor(package)
    x, y = (
        np.fromfile(package / part["file"], part["dtype"]).reshape(part["shape"])
        for part in (answer["input"], answer["output"])
    )
    assert (predictor.logits(x) == predictor.embed(package / answer["picture"])).all()
    np.testing.assert_allclose(predictor.logits(x), y, atol=1e-4)
    (best,) = predictor.predict(package / answer["picture"])
    assert (best.index, best.label) == (answer["index"], answer["label"])
    assert best.probability == pytest.approx(answer["probability"], abs=1e-4)


def test_the_example_is_no_part_of_the_data_around_it(package, data, tmp_path):
    photos = shutil.copytree(data / "train", tmp_path / "photos")
    shutil.copytree(package, photos / "model_export")
    shutil.copy(package / "example.png", photos / "red")
    for path in (photos, shutil.make_archive(tmp_path / "all", "zip", photos)):
        dataset = DataSource(path).open("train", or_other=True)
        assert (len(dataset), set(dataset.labels)) == (121, {0, 1, 2})


def small(outputs, channels=3, last=()):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(channels * 24, outputs), *last)
    return network.eval(), torch.zeros(1, channels, 4, 6)


def test_the_gate_notices_a_wrong_resize(monkeypatch, tmp_path):
    options = UNIT | {"out_dir": tmp_path / "p", "interpolation": "bicubic"}
    monkeypatch.setattr(inputs, "_PILLOW_CUBIC", -0.75)
    with pytest.raises(MismatchError, match="resizes a picture"):
        polu_export.export(*small(2), input="picture", **options)
    wrong = lambda name: source(name).replace("-0.5 : -0.75", "-0.51 : -0.75")  # noqa: E731
    monkeypatch.setattr("polu_export.compiler.native.linking.source", wrong)
    with pytest.raises(MismatchError, match="resizes a picture"):
        polu_export.export(*small(2), native=True, **options)


@pytest.mark.parametrize(
    ("network", "flags"),
    [
        (small(1, channels=1), {"classes": ["no", "yes"], "antialias": False}),
        (small(3, channels=1), {"multi_label": True, "input": "uint8"}),
        (small(3, last=[nn.LogSoftmax(1)]), {"input": "picture", "stretch": True}),
    ],
)
def test_a_library_follows_each_kind_of_contract(network, flags, tmp_path):
    polu_export.export(*network, tmp_path / "p", native=True, **UNIT, **flags)
    photo = np.asarray(picture(1, np.random.default_rng(0), 30))
    every = sorted(Predictor(tmp_path / "p").predict(photo, 9), key=lambda p: p.index)
    found = Library((tmp_path / "p" / "model.native.so").read_bytes(), 1).classify(photo)
    np.testing.assert_allclose(found, [p.probability for p in every], atol=1e-6)


def test_a_library_refuses_what_is_no_picture(native_package):
    library, pixels = (
        Library((native_package / "model.native.so").read_bytes(), 1),
        np.ones(12, "B"),
    )
    y = np.full(3, np.nan, np.float32)
    with library.calls() as calls:
        for arguments in ((0, 2, 2, 6), (pixels, 0, 2, 6), (pixels, 2, -1, 6), (pixels, 2, 2, 5)):
            with pytest.raises(PoluError, match="NULL, or a size"):
                require(calls, "polu_classify", *arguments, y, 1)
        with pytest.raises(PoluError, match="non-finite"):
            require(calls, "polu_probabilities", y, y.copy())
    with pytest.raises(PoluError, match="too thin"):
        library.classify(np.zeros((1, 600_000, 3), np.uint8))
