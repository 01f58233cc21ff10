import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from torch import nn

import polu_export
from benchmarks.networks import randomize, resnet18
from polu_export import MismatchError, PoLU, PoluError, Predictor
from polu_export.compiler import quantization as parameters
from polu_export.compiler.budget import divide_data
from polu_export.compiler.int8.build import prepare
from polu_export.compiler.int8.rebuild import build_int8
from polu_export.compiler.quantization import Quantization, Range, round_kernel
from polu_export.data.open import DataSource, open_dataset
from tests.helpers import UNIT, canonical, normal, pixels_of, run, write_folder


def test_zero_lies_on_an_edge_and_the_range_is_covered():
    low, high = np.array([-3.0, 0.5, -7, 2]), np.array([5.0, 9, -1, 2])
    quantization = Quantization.by_channel(Range(low, high, low))
    assert (quantization.offset % 1 == 0.5).all()
    assert (quantization.levels()[0] - quantization.scale / 2 <= low).all()
    assert (quantization.levels()[-1] + quantization.scale / 2 >= high).all()


def test_rounded_kernels_cannot_saturate_and_keep_their_sums():
    kernel = normal(8, 6, 5, 5)
    weights, step = round_kernel(kernel, np.zeros(8), np.ones((5, 5)))
    assert 2 * 255 * int(np.abs(weights).max()) < 2**15
    assert np.abs(weights.sum((2, 3)) - kernel.sum((2, 3)) / step[:, None]).max() <= 0.501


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
    np.testing.assert_allclose(run(build_int8(*prepare(model, [x])), x), run(model, x), atol=0.15)


def lopsided(spoiled, factor=1e4):
    """A layer whose one huge, unused channel leaves no codes for the others."""
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(3, 3, 1), nn.LeakyReLU(0.9))]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    for layer in [*layers[::2], network[-1]]:
        nn.init.eye_(layer.weight.data.view(3, 3))
        nn.init.zeros_(layer.bias)
    network[-1].weight.data = network[-1].weight.data.flip(0)
    for i in spoiled:
        layers[2 * i - 2].weight.data[0] *= factor
        layers[2 * i].weight.data[:, 0] /= factor
    return network.eval()


def test_the_sensitive_layer_is_kept_in_float(data, images, tmp_path):
    result = polu_export.export(
        lopsided([2]), images, tmp_path / "p", int8=True, **UNIT, data=data
    ).int8
    assert result.kept_in_float == ("4",)
    assert result.images == 420
    assert result.top1 >= result.float_top1 - 0.5 > 95


def test_native_code_gives_the_sensitive_layer_16_bits(data, images, tmp_path):
    options = {"int8": True, "native": True, "data": data, **UNIT}
    manifest = polu_export.export(lopsided([2], 1000), images, tmp_path / "p", **options)
    result = manifest.accuracy["native-int"]
    assert result.kept_in_16_bits == ("4",)
    assert result.top1 >= result.float_top1 - 0.5 > 95


def test_past_the_budget_nothing_is_written(data, images, tmp_path):
    with pytest.raises(MismatchError, match=r"int8 loses .* past --max-drop 0\.5"):
        polu_export.export(
            lopsided([1, 2, 3]), images, tmp_path / "p", int8=True, **UNIT, data=data
        )
    assert list(tmp_path.iterdir()) == []


def test_without_labels_agreement_is_the_judge(data, images, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for i, path in enumerate(data.rglob("*.png")):
        shutil.copy(path, flat / f"{i}.png")
    calibration, held_out = divide_data(DataSource(flat))
    assert not set(calibration.rows) & set(held_out.rows)
    result = polu_export.export(
        lopsided([2]), images, tmp_path / "p", int8=True, **UNIT, data=flat
    ).int8
    assert result.float_top1 is None
    assert result.agreement >= 99.5
    assert result.kept_in_float == ("4",)


def test_too_little_data_is_refused(tmp_path):
    with pytest.raises(PoluError, match="pass --data"):
        divide_data(None)
    with pytest.raises(PoluError, match="too few images"):
        divide_data(DataSource(write_folder(tmp_path, 50)))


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
    for largest in (parameters.MAX_WEIGHT, 127):
        monkeypatch.setattr(parameters, "MAX_WEIGHT", largest)
        paths.append(tmp_path / f"{largest}.onnx")
        ir.save(build_int8(*prepare(model, [x])), paths[-1])
    command = [qemu, "-cpu", "Haswell", sys.executable, "-c", REPLAY, tmp_path / "x.npy", *paths]
    subprocess.run(command, check=True, capture_output=True)
    packaged, ours, full_range = (np.load(f"{path}.npy") for path in paths)
    np.testing.assert_allclose(packaged, Predictor(package, "int8").logits(x), atol=5e-3)
    np.testing.assert_allclose(ours, run(model, x), atol=0.1)
    assert np.abs(full_range - run(model, x)).max() > 5  # So this processor does saturate.
