import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch

import polu_export
from benchmarks.faults import (
    FLOAT_FAULTS,
    exponent_off_by_one_percent,
    reseal,
    seed_fault,
    wrong_int8_table,
)
from benchmarks.networks import random_nin
from polu_export.api.against import reference_from
from polu_export.api.check import check_package
from polu_export.api.options import FileChoice
from polu_export.compiler import job as pipeline
from polu_export.frontend.hints import Hints
from polu_export.package.contract import Contract
from polu_export.package.read import open_package
from polu_export.package.results import FileResult, Limits, Report
from polu_export.parity.logits import compare_logits
from polu_export.runtime.options import RunOptions
from polu_export.testing import assert_parity
from tests.helpers import CLASSES

ONNX = ("onnx", "fast", "int8")


@pytest.fixture(scope="module")
def reference(checkpoint, package):
    return reference_from(checkpoint, Hints(), open_package(package))


@pytest.mark.parametrize(
    ("name", "fault"),
    [(name, fault) for name in ("model.onnx", "model.fast.onnx") for fault in FLOAT_FAULTS]
    + [("model.int8.onnx", wrong_int8_table)],
)
def test_each_fault_is_caught_and_located(package_copy, reference, name, fault):
    layer = seed_fault(package_copy, name, fault, seed=1)
    for against in (reference, None):
        report = check_package(open_package(package_copy), against, choice=FileChoice(ONNX))
        assert [file.name for file in report.files if file.problem] == [name]
        found = report.file(name).first_fault
        assert layer in (found.name, *found.includes)


@pytest.mark.parametrize("level", ["none", "basic", "extended", "all"])
@pytest.mark.parametrize("threads", [1, 3])
def test_no_false_alarm(package, reference, level, threads):
    report = check_package(
        open_package(package),
        reference,
        choice=FileChoice(ONNX),
        run=RunOptions(threads),
        level=level,
    )
    assert report.problems == []


@pytest.mark.parametrize("spread", [(0.05, 0.06), (1.0, 2.0)])
def test_no_false_alarm_at_extreme_exponents(spread, tmp_path):
    model = random_nin(spread=spread, width=0.25)
    assert polu_export.export(model, out_dir=tmp_path / "p").parity.passed


def test_every_format_passes_against_the_checkpoint_on_real_images(package, checkpoint, data):
    report = assert_parity(package, checkpoint, data=data)
    assert len(report.files) == 5
    assert all([r.inputs for r in file.logits] == ["golden", "data"] for file in report.files)


def test_another_checkpoint_fails_every_format(package):
    other = random_nin(seed=1, classes=CLASSES, size=(16, 16), width=0.2, batch_norm=True)
    assert len(polu_export.check(package, other).problems) == 5


def test_a_failed_export_names_the_layer_and_writes_nothing(cli, checkpoint, tmp_path, monkeypatch):
    make_fast, broken = pipeline.make_fast, []

    def faulty(model, compact):
        model = model.clone()
        broken.append(exponent_off_by_one_percent(model.graph, np.random.default_rng(1)))
        return make_fast(model)

    monkeypatch.setattr(pipeline, "make_fast", faulty)
    result = cli(checkpoint, "--onnx", "-o", tmp_path / "out")
    assert result.code == 1
    assert broken[0] in result.err
    assert list(tmp_path.iterdir()) == []


def test_nan_and_nothing_are_never_a_pass():
    good = np.ones((9, 3), np.float32)
    bad = good.copy()
    bad[4, 1] = np.nan
    contract = Contract(shape=(1,), unit_range=False, output_shape=(3,))
    assert compare_logits("golden", good, good, Limits(1, 1), contract).problem is None
    assert compare_logits("golden", bad, good, Limits(1, 1), contract).problem
    assert compare_logits("data", bad, good, None, contract).problem
    assert compare_logits("golden", good[:, :2], good, Limits(1, 1), contract).problem
    assert not Report("", "", ()).passed
    assert not Report("", "", (FileResult("model.onnx"),)).passed


def test_a_file_of_nan_fails(package_copy):
    model = onnx.load(path := package_copy / "model.fast.onnx")
    bias = next(t for t in model.graph.initializer if t.name == "classifier.bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(np.full(3, np.nan, np.float32), bias.name))
    onnx.save(model, path)
    reseal(package_copy, path.name)
    with pytest.raises(AssertionError, match="first wrong layer is logits"):
        assert_parity(package_copy, files=ONNX)


def test_reports_of_a_mismatch(cli, package_copy, tmp_path):
    layer = seed_fault(package_copy, "model.fast.onnx", FLOAT_FAULTS[5], seed=1)
    junit, page = tmp_path / "junit.xml", tmp_path / "report.html"
    result = cli("check", package_copy, "--json", "--junit", junit, "--html", page)
    assert result.code == 1
    files = json.loads(result.out)["files"]
    assert [file["first_wrong_layer"] for file in files] == [None, layer, None, None, None]
    suite = ElementTree.parse(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("5", "1")
    assert f"first wrong layer is {layer}" in page.read_text()
    assert f"first wrong layer is {layer}" in cli("check", package_copy, "--file", "fast").out


def test_a_check_that_cannot_run_replaces_a_passing_report(cli, refused, package_copy, tmp_path):
    junit = tmp_path / "junit.xml"
    assert cli("check", package_copy, "--file", "fast", "--junit", junit).code == 0
    (package_copy / "model.onnx").unlink()
    refused("model.onnx is missing", "check", package_copy, "--junit", junit)
    assert ElementTree.parse(junit).find("testsuite").get("errors") == "1"


def test_a_report_never_overwrites_another_file(refused, package, tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine")
    refused("will not overwrite", "check", package, "--html", notes)
    assert notes.read_text() == "mine"


def test_a_provider_never_falls_back_to_the_cpu(refused, package):
    refused("not installed", "check", package, "--provider", "nonesuch")
    # The CPU build of onnxruntime lists this provider, which runs none of our operators.
    refused("zure", "check", package, "--provider", "azure", "--file", "fast")


def test_a_torch_file_is_never_its_own_reference(refused, data, tmp_path):
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 3))
    polu_export.export(network, torch.zeros(1, 3, 4, 4), tmp_path / "p", torchscript=True, std=1)
    refused("pass --against", "check", tmp_path / "p", "--data", data)
