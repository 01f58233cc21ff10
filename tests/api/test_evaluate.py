"""`eval` shows what is wrong, and decides a release."""

import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import polu_export
from polu_export import Predictor
from tests.helpers import UNIT

RGB = ["red", "<b>green", "blue"]


def by_colour(folder, weights, bias=0.0, classes=RGB, **options):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(weights)))
    network[2].weight.data = torch.tensor(np.array(weights)).float()
    network[2].bias.data[:] = bias
    polu_export.export(network, torch.zeros(1, 3, 4, 4), folder, classes=classes, **UNIT, **options)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`old` is right on all 100 pictures, and `new` calls the 8 blue ones red."""
    root = tmp_path_factory.mktemp("release")
    for i, (name, count) in enumerate(zip(RGB, (46, 46, 8), strict=True)):
        (root / "data" / "test" / name).mkdir(parents=True)
        for n in range(count):
            colour = tuple(255 * np.eye(3, dtype=int)[i])
            Image.new("RGB", (4, 4), colour).save(root / "data" / "test" / name / f"{n}.png")
    by_colour(root / "old", np.log(18) * np.eye(3)[::-1], classes=RGB[::-1])
    by_colour(root / "new", np.log(18) * np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]]))
    return root


def test_the_report(folder, cli, tmp_path):
    page = tmp_path / "report.html"
    result = cli("eval", folder / "new", "--data", folder / "data", "--json", "--html", page)
    report = json.loads(result.out)
    assert (result.code, report["top1"]) == (0, 92)
    assert report["top1_interval"] == pytest.approx([85.0, 95.9], abs=0.05)
    figures = [(c["recall"], c["precision"]) for c in report["classes"]]
    assert figures == [(100, pytest.approx(100 * 46 / 54)), (100, 100), (0, None)]
    assert report["confusions"] == [{"label": "blue", "taken_for": "red", "images": 8}]
    assert report["calibration_error"] == pytest.approx(2, abs=1e-3)  # It states 90% throughout.
    assert {(m["image"].split("/")[-2], m["answer"]) for m in report["worst"]} == {("blue", "red")}
    text = page.read_text()
    assert (text.count("data:image/jpeg"), "<b>green" in text, "&lt;b&gt;green" in text) == (
        8,
        False,
        True,
    )
    assert "http" not in text
    lines = cli("eval", folder / "new", "--data", folder / "data").out.splitlines()
    assert lines[3].split()[:3] == ["blue", "8", "0.0%"]


def test_a_worse_model_fails_and_a_better_one_passes(folder, cli, refused, tmp_path):
    flags = "--data", folder / "data", "--junit", (junit := tmp_path / "eval.xml")
    result = cli("eval", folder / "new", "--against", folder / "old", *flags, "--json")
    found = json.loads(result.out)["against"]
    assert (result.code, found["overall"]["difference"], len(found["changed"])) == (1, -8, 8)
    assert [each["name"] for each in found["classes"] if each["worse"]] == ["blue"]
    assert ElementTree.parse(junit).find("testsuite").get("failures") == "2"
    page = "--html", tmp_path / "page.html"
    assert cli("eval", folder / "old", "--against", folder / "new", *flags, *page).code == 0
    assert ElementTree.parse(junit).find("testsuite").get("failures") == "0"
    refused("does not exist", "eval", folder / "old", "--against", tmp_path / "lost", *flags)
    assert ElementTree.parse(junit).find("testsuite").get("errors") == "1"


def test_a_few_lost_pictures_are_chance(folder):
    found = polu_export.evaluate(folder / "new", folder / "data", against=folder / "old", limit=30)
    assert (0 < found.against.overall.lost < 6, found.against.passed) == (True, True)


def test_a_multi_label_model_on_pictures_with_several_labels(folder, refused, tmp_path):
    rows = [("file", "red", "green", "blue")]
    for i, marks in enumerate([(1, 0, 0), (1, 1, 0), (0, 0, 0), (0, 1, 1)]):
        Image.new("RGB", (4, 4), tuple(255 * m for m in marks)).save(tmp_path / f"{i}.png")
        rows.append((f"{i}.png", *marks))
    with (tmp_path / "labels.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    options = {"classes": rows[0][1:], "multi_label": True}
    package = by_colour(tmp_path / "p", np.diag([4, 4, 0]), -2, **options)
    found = polu_export.evaluate(package, tmp_path / "labels.csv", html=tmp_path / "page.html")
    assert (found.all_labels_right, [c.recall for c in found.classes]) == (75, [100, 100, 0])
    refused("several labels", "eval", folder / "old", "--data", tmp_path / "labels.csv")
    refused("several labels", "train", "--data", tmp_path / "labels.csv", "-o", tmp_path / "run")


def test_a_binary_model(folder, tmp_path):
    for name in RGB[:2]:
        (tmp_path / name).symlink_to(folder / "data" / "test" / name)
    package = by_colour(tmp_path / ".p", [[-1, -1, 0]], classes=RGB[:2])
    found = polu_export.evaluate(package, tmp_path)
    assert [(c.recall, c.precision) for c in found.classes] == [(100, 50), (0, None)]


def test_predict_gives_features(folder, cli, tmp_path):
    package = by_colour(tmp_path / "p", 2 * np.eye(3), classes=None, regression=True)
    picture = folder / "data" / "test" / "blue" / "0.png"
    assert Predictor(package).embed(picture).tolist() == [0, 0, 2]
    assert json.loads(cli("predict", package, picture, "--json").out)[0]["output"] == [0, 0, 2]
    assert cli("predict", package, picture, "--csv").out.splitlines()[1].endswith(",0.0,0.0,2.0")


def test_an_export_names_its_stages_and_ends_with_what_to_serve(checkpoint, data, cli, tmp_path):
    lines = cli(checkpoint, "--data", data, "-o", tmp_path / "p").out.splitlines()
    assert any(line.endswith("s] Checking model.fast.onnx") for line in lines)
    (row,) = (line.split() for line in lines if line.startswith("model.fast.onnx"))
    top1 = polu_export.evaluate(tmp_path / "p", data).top1
    assert (row[2], float(row[3]) > 0, row[4]) == ("MB", True, f"{top1:.2f}%")
    assert "Serve model.fast.onnx." in lines[-1] and "--int8" in lines[-1]
