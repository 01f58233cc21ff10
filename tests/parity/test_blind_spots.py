"""The gate fails, and blames the right file, where it might have seen nothing."""

import json

import onnx
import pytest

import polu_export
from benchmarks.faults import exponent_off_by_one_percent, reseal, seed_fault
from polu_export import MismatchError
from polu_export.graph.layers import LAYERS_KEY


def test_a_file_that_has_lost_its_layers_fails(package_copy):
    model = onnx.load(path := package_copy / "model.fast.onnx")
    next(entry for entry in model.metadata_props if entry.key == LAYERS_KEY).value = "[]"
    onnx.save(model, path)
    reseal(package_copy, path.name)
    assert "layers are lost" in polu_export.check(package_copy, files=["fast"]).problems[0]


def test_a_fault_in_the_reference_is_blamed_on_it(package_copy):
    layer = seed_fault(package_copy, "model.onnx", exponent_off_by_one_percent, 0)
    (problem,) = polu_export.check(package_copy, files=["fast"]).problems
    assert problem.startswith(f"model.onnx: first wrong layer is {layer}")


@pytest.mark.parametrize(
    "change",
    [lambda c: c["classes"].reverse(), lambda c: c["transform"].update(stretch=True)],
    ids=["classes", "resizing"],
)
def test_a_changed_contract_is_a_mismatch(package_copy, checkpoint, change):
    manifest = json.loads((package_copy / "manifest.json").read_text())
    change(manifest["contract"])
    (package_copy / "manifest.json").write_text(json.dumps(manifest))
    for against in (None, checkpoint):
        with pytest.raises(MismatchError, match="its contract has"):
            polu_export.check(package_copy, against)


def test_a_file_of_an_unknown_kind_is_named_and_skipped(package_copy, cli):
    (package_copy / "model.future").write_text("?")
    reseal(package_copy, "model.future")
    result = cli("check", package_copy, "--file", "fast")
    assert (result.code, "model.future matches its checksum but was not run" in result.out) == (
        0,
        True,
    )
