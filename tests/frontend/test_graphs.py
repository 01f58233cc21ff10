"""Files that hold their own network, and networks that the user builds."""

import io
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import polu_export
from benchmarks.networks import WherePoLU, random_nin, randomize
from polu_export import PoluError, Predictor
from polu_export.data.class_names import read_classes
from polu_export.formats.zips import pack, read_entries
from tests.helpers import ROOT

X = torch.rand(5, 3, 9, 9, generator=torch.Generator().manual_seed(0))


class Own(nn.Module):
    def __init__(self, top=1.0):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6)
        self.exponent = nn.Parameter(torch.linspace(0.3, 0.8, 6))
        self.top = top
        self.head = nn.Linear(6 * 7 * 7, 4)

    def forward(self, x):
        x = self.norm(self.conv(x))
        x = torch.where(
            x >= 0, x, -(x.abs() ** self.exponent.clamp(0.1, self.top).view(1, -1, 1, 1))
        )
        return self.head(x.view(x.size(0), -1))


@pytest.fixture(scope="module")
def own():
    torch.manual_seed(0)
    return randomize(Own())


FREE = ({0: torch.export.Dim.AUTO},)
SAVERS = {
    "scripted": lambda m, p: torch.jit.save(torch.jit.script(m), p),
    "traced": lambda m, p: torch.jit.save(torch.jit.trace(m, X), p),
    "pt2": lambda m, p: torch.export.save(torch.export.export(m, (X,), dynamic_shapes=FREE), p),
    "pt2 of batch 1": lambda m, p: torch.export.save(torch.export.export(m, (X[:1],)), p),
    "onnx with external data": lambda m, p: torch.onnx.export(m, (X[:1],), p, verbose=False),
    "onnx of opset 11": lambda m, p: torch.onnx.export(
        m, (X[:3],), p, dynamo=False, opset_version=11
    ),
}


@pytest.mark.parametrize("form", SAVERS)
def test_each_form_gives_the_same_package(cli, own, tmp_path, form):
    SAVERS[form](own, path := tmp_path / ("m.pt2" if "pt2" in form else "m.bin"))
    flags = [
        "--input-shape",
        "3,9,9",
        "--mean",
        "0.4,0.5,0.6",
        "--std",
        "0.25",
        "--classes",
        "a,b,c,d",
    ]
    result = cli(path, "-o", tmp_path / "out", *flags)
    assert (result.code, result.err) == (0, "")
    assert [n.op_type for n in onnx.load(tmp_path / "out" / "model.onnx").graph.node].count(
        "PoLU"
    ) == 1
    predictor = Predictor(tmp_path / "out")
    expected = own((X - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.25).detach()
    np.testing.assert_allclose(predictor.logits(X.numpy()), expected, atol=1e-4)
    assert predictor.classes == ("a", "b", "c", "d")
    for file in (tmp_path / "out").iterdir():
        assert str(ROOT).encode() not in file.read_bytes()


@pytest.mark.parametrize("name", ["model.onnx", "model.torchscript", "model.pt2"])
def test_our_own_files_export_again(package, tmp_path, name):
    x = np.load(package / "golden.npz")["input"]
    assert polu_export.export(package / name, x, tmp_path / "out").variant == "signed"
    errors = np.abs(Predictor(tmp_path / "out").logits(x) - Predictor(package).logits(x))
    assert np.median(errors) < 1e-5


def test_a_factory_by_module_name(cli, refused, own, tmp_path):
    torch.save(own.state_dict(), path := tmp_path / "m.pt")
    common = (path, "-o", tmp_path / "out", "--model", f"{__file__}:Own")
    refused("--input-shape", *common)
    refused("does not run on", *common, "--input-shape", "3,8,8")
    refused("divide them by 255", *common, "--input-shape", "3,9,9", "--mean", "120")
    refused("2 class names", *common, "--input-shape", "3,9,9", "--classes", "a,b")
    refused("must hold", *common, "--input-shape", "3,99999,99999")
    refused("No module", path, "--model", "nowhere.at_all:Own")
    loaded = polu_export.load(path, "tests.frontend.test_graphs:Own")
    assert torch.equal(loaded(X), own(X))


def test_the_callers_module_is_left_as_it_was(tmp_path):
    network = nn.Sequential(
        nn.Linear(6, 5), nn.Dropout(), polu_export.PoLU(5), nn.Linear(5, 2)
    ).double()
    assert polu_export.export(network, torch.zeros(1, 6), tmp_path / "out").parity.passed
    assert network.training
    assert network[0].weight.dtype == torch.float64


def test_a_clamp_between_a_float_and_an_integer(tmp_path):
    assert polu_export.export(Own(top=1), X, tmp_path / "out").variant == "signed"


def test_a_program_saved_in_training_mode_is_named_as_such(tmp_path):
    torch.export.save(torch.export.export(Own().train(), (X,)), tmp_path / "m.pt2")
    with pytest.raises(PoluError, match=r"after \.eval"):
        polu_export.export(tmp_path / "m.pt2", out_dir=tmp_path / "out")


def test_a_near_miss_is_reported(tmp_path):
    class Softened(WherePoLU):
        def forward(self, x):
            return torch.where(x >= 0, x, -((x.abs() + 1e-8) ** self.exponent))

    network = nn.Sequential(nn.Conv2d(1, 2, 9), Softened(torch.tensor([0.4, 0.6])), nn.Flatten())
    manifest = polu_export.export(network, X[:, :1], tmp_path / "out")
    assert (manifest.variant, manifest.near_misses) == (None, ("1",))


@pytest.mark.parametrize(
    "architecture",
    [
        {"variant": "mirrored", "preprocessing": "zca"},
        {"exponents": "shared", "preprocessing": "contrast", "size": (13, 15)},
        {"exponents": "fixed"},
        {"activation": "relu", "batch_norm": True},
        {"activation": "leaky-relu"},
        {"activation": "prelu", "batch_norm": True},
        {"activation": "elu", "preprocessing": "zca"},
    ],
    ids=lambda fields: ",".join(map(str, fields.values())),
)
def test_every_network_that_we_train_exports(architecture, data, tmp_path):
    model = random_nin(
        **{"size": (16, 16), "width": 0.1, "classes": ("blue", "green", "red")} | architecture
    )
    model.preprocess.fit(torch.randint(256, (64, 3, *model.architecture.size), dtype=torch.uint8))
    manifest = polu_export.export(model, out_dir=tmp_path / "p", int8=True, data=data, max_drop=100)
    assert len(manifest.parity.files) == 3
    x = np.random.default_rng(0).integers(0, 200, (8, *manifest.contract.shape), np.uint8)
    x[0] = 77  # A flat image has no contrast to normalise.
    expected = model(torch.tensor(x / 255, dtype=torch.float32)).detach().numpy()
    fast, int8 = (Predictor(tmp_path / "p", file).logits(x) for file in ("fast", "int8"))
    np.testing.assert_allclose(fast, expected, atol=2e-3)
    assert np.linalg.norm(int8 - expected) < 0.1 * np.linalg.norm(expected)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def in_program(old, new):
    def change(entries, marker):
        text = entries["models/model.json"].decode()
        assert old in text
        code = f"open('{marker}', 'w')"
        entries["models/model.json"] = text.replace(old, new.replace("CODE", code)).encode()

    return change


def pickled_sample(entries, marker):
    torch.save(Trap(marker), buffer := io.BytesIO())
    entries["data/sample_inputs/model.pt"] = buffer.getvalue()


def pickled_weight(entries, marker):
    config = json.loads(entries[name := "data/weights/model_weights_config.json"])
    first = next(iter(config["config"].values()))
    first["use_pickle"] = True
    torch.save(Trap(marker), buffer := io.BytesIO())
    entries[name], entries[f"data/weights/{first['path_name']}"] = (
        json.dumps(config),
        buffer.getvalue(),
    )


@pytest.mark.parametrize(
    "change",
    [
        pickled_sample,
        pickled_weight,
        in_program('"expr_str": "', '"expr_str": "CODE and '),
        in_program("torch.ops.aten.conv2d.default", "torch.os.system"),
    ],
)
def test_no_code_in_a_pt2_runs(package, tmp_path, change):
    entries = read_entries((package / "model.pt2").read_bytes())
    change(entries, tmp_path / "ran")
    (tmp_path / "m.pt2").write_bytes(pack(entries).getvalue())
    with pytest.raises(PoluError, match=r"could run code|not plain"):
        polu_export.load(tmp_path / "m.pt2")
    assert not (tmp_path / "ran").exists()


class Writes(nn.Module):
    def forward(self, x):
        torch.save(x, "ran")
        return x


def test_torchscript_that_writes_files_is_refused(tmp_path):
    torch.jit.save(torch.jit.script(Writes()), tmp_path / "m.pt")
    with pytest.raises(PoluError, match="will not run"):
        polu_export.load(tmp_path / "m.pt")


def test_a_cut_off_onnx_file(refused, package, tmp_path):
    (tmp_path / "m.onnx").write_bytes((package / "model.onnx").read_bytes()[:5000])
    refused("cut off", tmp_path / "m.onnx", "-o", tmp_path / "out")


def test_class_names_as_people_save_them(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcat, tabby \r\n\r\nchién\r\n".encode())
    (tmp_path / "a.json").write_text('["cat, tabby", "chi\\u00e9n"]')
    for name in ("a.txt", "a.json"):
        assert read_classes(tmp_path / name).names == ("cat, tabby", "chién")
    assert read_classes(", ".join(["name"] * 1000)).names == ("name",) * 1000
    with pytest.raises(PoluError, match="neither a file"):
        read_classes("missing.txt")


def test_the_sample_script(tmp_path):
    script = ROOT / "samples" / "own_network.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert polu_export.check(tmp_path / "own_export").passed
