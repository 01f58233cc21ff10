import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import polu_export
from benchmarks.networks import randomize, resnet18
from polu_export import MismatchError, PoLU, PoluError, Predictor
from polu_export.compiler import integers, rounding
from polu_export.compiler.budget import divide_data
from polu_export.compiler.calibrate import Range
from polu_export.compiler.int8 import products
from polu_export.compiler.int8.build import prepare
from polu_export.compiler.int8.rebuild import build_int8
from polu_export.compiler.linear import Linear
from polu_export.compiler.quantization import Quantization
from polu_export.data.open import DataSource, open_dataset
from polu_export.package.artifacts import find
from polu_export.runtime.engine import open_engine
from tests.helpers import UNIT, canonical, normal, op_types, pixels_of, run, write_folder


def in_int8(model, x):
    return build_int8(*prepare(model, [x]))[0]


def test_zero_lies_on_an_edge_and_the_range_is_covered():
    low, high = np.array([-3.0, 0.5, -7, 2]), np.array([5.0, 9, -1, 2])
    quantization = Quantization.by_channel(Range(low, high, *[low] * 3))
    assert (quantization.offset % 1 == 0.5).all()
    assert (quantization.levels()[0] - quantization.scale / 2 <= low).all()
    assert (quantization.levels()[-1] + quantization.scale / 2 >= high).all()


def test_rounding_errors_cancel_and_no_sum_saturates():
    """On channels and pixels that are much alike, as a network's are."""
    smooth = normal(16, 4, 3, 3).repeat(4, 2).repeat(4, 3)
    x = np.einsum("nchw,cd->ndhw", smooth, normal(4, 32)) + normal(16, 32, 12, 12) / 10
    model = canonical("c = Conv(x, w) y = Relu(c)", (32, 12, 12), w=normal(8, 32, 3, 3)).model
    model, plan, *_ = prepare(model, [x])
    layer = Linear.of(model.graph[0])
    found = plan.rounded(layer, np.ones(1))
    assert 2 * 255 * int(np.abs(found.weights).max()) < 2**15
    step = found.step[:, None, None, None]
    errors = [
        torch.conv2d(torch.tensor(x), torch.tensor(weights * step - layer.kernel).float()).std()
        for weights in (found.weights, np.rint(layer.kernel / step))
    ]
    assert errors[0] < errors[1] / 3


def test_the_network_stays_in_int8_on_standard_operators(package):
    nodes = onnx.load(package / "model.int8.onnx").graph.node
    types = [node.op_type for node in nodes]
    assert types.count("QLinearConv") == types.count("GatherElements") == 8
    assert {node.domain for node in nodes} == {""}
    assert "Log" not in types


def relative_error(package, x):
    exact, rounded = (Predictor(package, file).logits(x) for file in ("fast", "int8"))
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


@pytest.fixture(scope="module")
def images(data):
    return pixels_of(open_dataset(data, "test").sample(64), (16, 16))


def dense():
    layers = [nn.Flatten(), nn.Linear(768, 32), nn.BatchNorm1d(32), PoLU(32, variant="mirrored")]
    return randomize(
        nn.Sequential(*layers, nn.Linear(32, 16, bias=False), nn.ReLU(), nn.Linear(16, 3))
    )


def unusual():
    return randomize(
        nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2),
            nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4),
            nn.Tanh(),
            nn.Conv2d(8, 8, 1),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 3, 1),
            PoLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
    )


@pytest.mark.parametrize(
    "build", [lambda: resnet18(8, 3), dense, unusual], ids=["resnet", "dense", "unusual"]
)
def test_other_networks(build, data, images, tmp_path):
    manifest = polu_export.export(
        build(), images, tmp_path / "p", int8=True, **UNIT, data=data, max_drop=100
    )
    assert manifest.int8.kept_in_float == ()
    assert relative_error(tmp_path / "p", images) < 0.1
    assert polu_export.check(tmp_path / "p", data=data).passed


def test_two_activations_in_a_row():
    body = "c = Conv(x, w) e = Elu(c) r = LeakyRelu(e) y = Flatten(r)"
    model, x = canonical(body, (3, 4, 4), w=normal(4, 3, 1, 1)).model, normal(8, 3, 4, 4, seed=1)
    np.testing.assert_allclose(run(in_int8(model, x), x), run(model, x), atol=0.15)


def lopsided(spoiled=(), loud=(), factor=1e4):
    """Tells red from green from blue.

    After a `loud` layer one channel is huge, and after a `spoiled` one all share a huge offset.
    """
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(3, 3, 1), nn.LeakyReLU(0.9))]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    for layer in [*layers[::2], network[-1]]:
        nn.init.eye_(layer.weight.data.view(3, 3))
        nn.init.zeros_(layer.bias)
    network[-1].weight.data = network[-1].weight.data.flip(0)
    layers[4].weight.data *= 1 + 2**-20  # Equal weights would share a name.
    for i in loud:
        layers[2 * i - 2].weight.data[0] *= factor
        layers[2 * i].weight.data[:, 0] /= factor
    for i in spoiled:
        layers[2 * i - 2].bias.data += factor
        layers[2 * i].bias.data -= factor
    return network.eval()


def export(network, data, folder, **options):
    example = torch.zeros(1, 3, 16, 16)
    return polu_export.export(
        network, example, folder / "p", int8=True, data=data, **UNIT, **options
    )


def test_a_loud_channel_is_balanced(data, tmp_path):
    for result in export(lopsided(loud=[1, 2, 3]), data, tmp_path, native=True).accuracy.values():
        assert result.kept_in_float + result.kept_in_16_bits == ()
        assert result.top1 >= result.float_top1 - 0.5 > 95


def test_a_layer_that_would_be_all_noise_is_spared(data, tmp_path):
    manifest = export(lopsided([2], factor=300), data, tmp_path, native=True)
    assert manifest.int8.kept_in_float == manifest.accuracy["native-int"].kept_in_16_bits == ("4",)
    assert (manifest.int8.images, manifest.int8.pictures) == (420, "held-out")
    assert manifest.int8.top1 >= manifest.int8.float_top1 - 0.5 > 95
    assert max(layer.limit for layer in manifest.parity.file("model.int8.onnx").layers) < 0.5


def test_the_most_sensitive_layer_is_spared_first(data, tmp_path):
    network = lopsided([2], factor=15)
    assert export(network, data, tmp_path, max_drop=100).int8.kept_in_float == ()
    tight = export(network, data, tmp_path, max_drop=100).int8.loss / 2
    assert export(network, data, tmp_path, max_drop=tight).int8.kept_in_float == ("4",)


def test_past_the_budget_nothing_is_written(data, tmp_path):
    with pytest.raises(MismatchError, match=r"int8 loses .* past --max-drop 1e-06"):
        export(lopsided(), data, tmp_path, max_drop=1e-6)
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_integer_layer_fails_whatever_the_budget(data, tmp_path, monkeypatch):
    convolve = products.convolve

    def faulty(op, layer, source, rounded, result):
        wrong = replace(rounded, step=rounded.step * (1 + 0.1 * (layer.name == "4")))
        return convolve(op, layer, source, wrong, result)

    monkeypatch.setattr("polu_export.compiler.int8.rebuild.convolve", faulty)
    with pytest.raises(MismatchError, match="first wrong layer is 4"):
        export(lopsided(), data, tmp_path, max_drop=100)


def test_a_hundred_pictures_suffice_with_or_without_labels(data, images, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for i, path in enumerate(sorted(data.glob("train/*/*.png"))[10:110]):
        shutil.copy(path, flat / f"{i}.png")
    calibration, judged = divide_data(DataSource(flat))
    assert (len(calibration), len(set(judged.rows) - set(calibration.rows))) == (50, 50)
    result = export(lopsided(), flat, tmp_path).int8
    assert (result.top1, result.interval[1] < 0.5) == (None, True)
    assert "trained on" in result.describe()
    (flat / "0.png").unlink()
    with pytest.raises(PoluError, match="needs 100 pictures"):
        export(lopsided(), flat, tmp_path)


def test_a_small_test_split_is_joined_by_training_pictures(tmp_path):
    write_folder(tmp_path / "train", 40)
    write_folder(tmp_path / "test", 4, seed=1)
    calibration, judged = divide_data(DataSource(tmp_path))
    assert (len(calibration), len(judged), judged.split) == (60, 72, None)
    assert not set(calibration.names(range(60))) & set(judged.names(range(72)))


@pytest.mark.parametrize("form", ["bytes", "floats", "scaled", "loader"])
def test_pictures_in_memory(form, data, tmp_path):
    dataset = open_dataset(data, "train")
    pixels, scale = pixels_of(dataset, (16, 16)), {"mean": 0.5, "std": 0.25, "resize": 20}
    scaled, labels = torch.tensor(pixels / 255 - 0.5).float() * 4, torch.tensor(dataset.labels)
    given = {
        "bytes": (pixels.transpose(0, 2, 3, 1), dataset.labels),
        "floats": (pixels / 255, dataset.labels),
        "scaled": (scaled, labels),
        "loader": DataLoader(TensorDataset(scaled, labels), 7),
    }[form]
    found = polu_export.export(lopsided(), scaled, tmp_path / "p", int8=True, data=given, **scale)
    assert (found.int8.images, found.int8.top1 > 95) == (60, True)
    with pytest.raises(PoluError, match="pixels in 0 to 1"):
        polu_export.export(lopsided(), scaled, tmp_path / "q", data=scaled * 99, **scale)


def test_dim_pictures_leave_room_for_bright_ones(model, data, images, tmp_path):
    dim = pixels_of(open_dataset(data, "train"), (16, 16)) // 4
    polu_export.export(model, None, tmp_path / "p", int8=True, data=dim, max_drop=100)
    assert relative_error(tmp_path / "p", images) < 0.1


def test_no_sum_overflows_and_nan_is_no_answer(tmp_path):
    size = 3 * 224 * 224
    network = nn.Sequential(nn.Flatten(), nn.Linear(size, 4), nn.ReLU(), nn.Linear(4, 2))
    nn.init.constant_(network[1].weight, 1 / size)
    greys = np.random.default_rng(0).integers(0, 256, (100, 4, 4, 3), np.uint8)
    greys[0] |= 240
    x = np.ones((2, 3, 224, 224), np.float32)
    options = {"int8": True, "native": True, "data": greys, "max_drop": 100, **UNIT}
    polu_export.export(network, x, tmp_path / "p", **options)
    x[1, 0, 0, 0] = np.nan
    for key in ("int8", "native-int"):
        with open_engine(find(key), (tmp_path / "p" / find(key).name).read_bytes()) as engine:
            white, lost = engine(x)
        np.testing.assert_allclose(white, network(torch.tensor(x[:1]))[0].detach(), atol=0.03)
        assert np.isnan(lost).all()


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 64, 4, stride=4), nn.Linear(64, 3)
        self.block = nn.TransformerEncoderLayer(64, 4, 256, 0, "gelu", batch_first=True)

    def forward(self, x):
        return self.head(self.block(self.patches(x).flatten(2).transpose(1, 2)).mean(1))


def test_dense_layers_over_tokens_are_integers(data, images, tmp_path):
    files = export(Tokens().eval(), data, tmp_path, max_drop=100).files
    assert files["model.int8.onnx"].size < 0.35 * files["model.onnx"].size
    assert op_types(ir.load(tmp_path / "p" / "model.int8.onnx")).count("MatMulInteger") == 4
    assert relative_error(tmp_path / "p", images) < 0.03
    assert polu_export.check(tmp_path / "p", data=data).passed


def test_a_file_that_gains_no_speed_is_smaller_and_says_so(data, tmp_path):
    layers = [nn.Conv2d(8 if i else 3, 8, 3, padding=1) for i in range(3)]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    options = {"int8": True, "data": data / "train", "max_drop": 100, **UNIT}
    with pytest.warns(polu_export.PoluWarning, match="no faster"):
        polu_export.export(network, torch.zeros(1, 3, 96, 96), tmp_path / "p", **options)
    weights = onnx.load(tmp_path / "p" / "model.int8.onnx").graph.initializer
    assert sum(tensor.data_type == tensor.INT8 for tensor in weights) == 3


REPLAY = """
import sys, numpy as np, onnxruntime as ort
for path in sys.argv[2:]:
    np.save(path + ".npy", ort.InferenceSession(path).run(None, {"input": np.load(sys.argv[1])})[0])
"""


def test_it_is_right_without_vnni(package, tmp_path, monkeypatch):
    qemu = shutil.which("qemu-x86_64")
    if platform.machine() != "x86_64" or not (qemu or os.environ.get("POLU_EXPORT_ALL_TESTS")):
        pytest.skip("needs qemu-x86_64 on x86-64")
    # The worst case: the largest weights on the brightest pixels.
    body = "c = Conv(x, w) m = GlobalAveragePool(c) y = Flatten(m)"
    model = canonical(body, (3, 16, 16), w=np.ones((4, 3, 3, 3))).model
    x = np.load(package / "golden.npz")["input"][:4]
    x[0] = 1
    np.save(tmp_path / "x.npy", x)
    paths = [shutil.copy(package / "model.int8.onnx", tmp_path / "package.onnx")]
    for largest in (rounding.MAX_WEIGHT, 127):
        for module in (rounding, integers):
            monkeypatch.setattr(module, "MAX_WEIGHT", largest)
        paths.append(tmp_path / f"{largest}.onnx")
        ir.save(in_int8(model, x), paths[-1])
    command = [qemu, "-cpu", "Haswell", sys.executable, "-c", REPLAY, tmp_path / "x.npy", *paths]
    subprocess.run(command, check=True, capture_output=True)
    packaged, ours, full_range = (np.load(f"{path}.npy") for path in paths)
    np.testing.assert_allclose(packaged, Predictor(package, "int8").logits(x), atol=5e-3)
    np.testing.assert_allclose(ours, run(model, x), atol=0.1)
    assert np.abs(full_range - run(model, x)).max() > 5  # So this processor does saturate.
