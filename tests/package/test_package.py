import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import polu_export
from benchmarks.faults import reseal
from polu_export import PoluError, Predictor
from polu_export.package.read import open_package
from polu_export.package.write import staged
from tests.helpers import CLASSES, ROOT


def test_the_onnx_files_keep_their_contract(package):
    for path in package.glob("*.onnx"):
        model = onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
        (x,), (y,) = model.graph.input, model.graph.output
        dims = [[d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in (x, y)]
        assert (x.name, y.name, dims) == ("input", "logits", [["batch", 3, 16, 16], ["batch", 3]])
        assert model.ir_version == 8
        assert {e.key: e.value for e in model.metadata_props}["polu.variant"] == "signed"
        polus = sum((node.domain, node.op_type) == ("polu", "PoLU") for node in model.graph.node)
        assert (polus, len(model.functions)) == ((8, 1) if path.name == "model.onnx" else (0, 0))
    (function,) = onnx.load(package / "model.onnx").functions
    assert {"Abs", "Pow", "Sign", "Where"} <= {node.op_type for node in function.node}
    assert open_package(package).manifest.contract.classes == CLASSES


def test_no_file_holds_a_path(package, checkpoint):
    for path in package.iterdir():
        content = path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                content += b"".join(map(archive.read, archive.namelist()))
        for secret in (
            ROOT,
            checkpoint.parent.parent,
            Path(torch.__file__).parent,
            "site-packages",
        ):
            assert str(secret).encode() not in content, path.name


PLAIN_TORCH = """
import sys, numpy as np, torch
sys.modules["polu_export"] = sys.modules["polu_ops"] = None
golden = np.load("golden.npz")
for module in (torch.jit.load("model.torchscript"), torch.export.load("model.pt2").module()):
    for count in (1, 2, 100):
        x, y = (np.resize(golden[k], (count, *golden[k].shape[1:])) for k in ("input", "logits"))
        assert np.median(np.abs(module(torch.tensor(x)).detach().numpy() - y)) < 1e-4
"""


def test_torch_files_load_without_us(package):
    done = subprocess.run([sys.executable, "-c", PLAIN_TORCH], cwd=package, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_exporting_again_replaces_ours_and_keeps_theirs(cli, checkpoint, package_copy):
    (package_copy / "notes").mkdir()
    (package_copy / "notes" / "todo.txt").write_text("mine")
    result = cli(checkpoint, "--torchscript", "-o", package_copy)
    assert (result.code, result.err) == (0, "")
    assert "Removed model.fast.onnx, model.int8.onnx, model.onnx, model.pt2," in result.out
    held = {path.name for path in package_copy.iterdir() if not path.name.startswith("example.")}
    assert held == {"model.torchscript", "manifest.json", "golden.npz", "README.md", "notes"}
    assert (package_copy / "notes" / "todo.txt").read_text() == "mine"
    assert list(package_copy.parent.iterdir()) == [package_copy]
    assert polu_export.check(package_copy).passed


def test_files_that_we_did_not_write_are_safe(refused, checkpoint, package_copy, tmp_path):
    (package_copy / "README.md").write_text("edited")
    (other := tmp_path / "other").mkdir()
    (other / "model.onnx").write_text("mine")
    refused("README.md", checkpoint, "-o", package_copy)
    refused("did not write", checkpoint, "-o", other)
    refused("not a folder", checkpoint, "-o", other / "model.onnx")
    refused("cannot write", checkpoint, "-o", other / "model.onnx" / "below")
    assert (package_copy / "README.md").read_text() == "edited"
    assert (other / "model.onnx").read_text() == "mine"


def edit_manifest(package, change):
    manifest = json.loads((package / "manifest.json").read_text())
    change(manifest)
    (package / "manifest.json").write_text(json.dumps(manifest))


def test_a_new_file_never_replaces_the_users_own_of_that_name(package_copy):
    edit_manifest(package_copy, lambda m: (m["files"].pop("model.pt2"), m["parity"]["files"].pop()))
    with pytest.raises(PoluError, match="did not write"), staged(package_copy) as folder:
        (folder / "model.pt2").write_text("new")
    assert (package_copy / "model.pt2").stat().st_size > 3


def test_an_interrupted_export_leaves_the_old_package(package_copy):
    with pytest.raises(KeyboardInterrupt), staged(package_copy) as folder:
        (folder / "model.onnx").write_text("half")
        raise KeyboardInterrupt
    assert list(package_copy.parent.iterdir()) == [package_copy]
    assert polu_export.check(package_copy, files=["onnx"]).passed


def no_inputs(package):
    np.savez(package / "golden.npz", input=np.zeros((0, 3, 16, 16)), logits=np.zeros((0, 3)))
    reseal(package, "golden.npz")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda p: (p / "manifest.json").unlink(), "no manifest.json"),
        (lambda p: (p / "manifest.json").write_text('{"format": "polu'), "damaged"),
        (lambda p: (p / "manifest.json").write_text("{}"), "another program's"),
        (lambda p: (p / "model.pt2").unlink(), "incomplete"),
        (
            lambda p: (p / "model.onnx").write_bytes((p / "model.onnx").read_bytes()[::-1]),
            "checksum",
        ),
        (lambda p: edit_manifest(p, lambda m: m.update(version=99)), "upgrade"),
        (lambda p: edit_manifest(p, lambda m: m["files"].pop("model.fast.onnx")), "incomplete"),
        (
            lambda p: edit_manifest(
                p, lambda m: m["files"].update({"../x": m["files"]["README.md"]})
            ),
            "inside",
        ),
        (no_inputs, "no inputs"),
    ],
)
def test_damage_is_refused(refused, package_copy, damage, cause):
    damage(package_copy)
    refused(cause, "check", package_copy)


@pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests" / "formats").glob("v*")), ids=lambda p: p.name
)
def test_every_released_format_still_opens(folder):
    # Native files are left out: they are code, and for one kind of CPU.
    model, golden = (
        polu_export.load(folder / "model.pt"),
        np.load(folder / "package" / "golden.npz"),
    )
    logits = model(torch.tensor(golden["input"])).detach().numpy()
    assert np.median(np.abs(logits - golden["logits"])) < 1e-5
    assert model.architecture.classes == Predictor(folder / "package").classes == CLASSES
    for against in (None, folder / "model.pt"):
        report = polu_export.check(folder / "package", against)
        assert report.passed
        assert [file.name for file in report.files] == open_package(
            folder / "package"
        ).manifest.models
