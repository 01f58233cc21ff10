"""Wide kernels as Fourier products: exact before rounding, and about as good as direct after it."""

import numpy as np
import onnx
import pytest
from torch import nn

import polu_export
from benchmarks.networks import randomize
from polu_export import PoLU
from polu_export.compiler.int8 import fourier
from polu_export.compiler.int8.build import build_int8
from polu_export.compiler.int8.search import prepare
from tests.helpers import canonical, normal, op_types, run


@pytest.mark.parametrize("step", [1, 2, 9, 16])
@pytest.mark.parametrize("taps", [1, 4, 5, 7])
def test_the_transforms_convolve(step, taps):
    a, g, b = fourier.transforms(step, taps, step + taps - 1)
    kernel, row = normal(taps), normal(step + taps - 1, seed=1)
    np.testing.assert_allclose(a @ ((g @ kernel) * (b @ row)), np.correlate(row, kernel), atol=1e-5)
    assert len(g) <= 1.5 * len(row)


def errors(conv, size, taps, after="Elu", inputs=64, **weights):
    """The relative error with and without Fourier products, and whether they were used."""
    weights = {"w": normal(96, inputs, *taps) / 40, "b": normal(96)} | weights
    body = f"c = Conv<{conv}>(x, w, b) e = {after}(c) y = Flatten(e)"
    model, x = canonical(body, (64, *size), **weights).model, normal(8, 64, *size, seed=1) + 0.5
    expected, prepared = run(model, x), prepare(model, [x[:4], x[4:]])
    built = [build_int8(*prepared, fourier=choice) for choice in (True, False)]
    both = [np.linalg.norm(run(m, x) - expected) / np.linalg.norm(expected) for m in built]
    assert "QLinearMatMul" not in op_types(built[1])
    return *both, "QLinearMatMul" in op_types(built[0])


@pytest.mark.parametrize(
    ("conv", "size", "taps"),
    [
        ("pads=[2,2,2,2]", (16, 16), (5, 5)),
        ("pads=[0,1,2,3]", (12, 15), (5, 5)),
        ("pads=[3,4,1,0]", (9, 14), (5, 5)),
        ("group=1", (18, 22), (7, 7)),
        ("pads=[3,3,3,3]", (8, 31), (7, 7)),  # two tiles, which overhang
        ("pads=[1,3,2,2]", (8, 16), (4, 6)),
    ],
)
@pytest.mark.parametrize("after", ["Elu", "Relu"])
def test_it_errs_about_as_much_as_a_direct_convolution(conv, size, taps, after):
    ours, direct, used = errors(conv, size, taps, after)
    assert used
    assert ours < 2 * direct < 0.06


def test_dead_channels_do_not_spoil_the_others():
    kernel = normal(96, 64, 5, 5) / 40
    kernel[0], kernel[1] = 0, kernel[1] * 1e-6
    ours, direct, used = errors("pads=[2,2,2,2]", (16, 16), (5, 5), w=kernel)
    assert used
    assert ours < 2 * direct < 0.06


@pytest.mark.parametrize(
    ("conv", "size", "taps", "inputs"),
    [
        ("pads=[1,1,1,1]", (16, 16), (3, 3), 64),
        ("pads=[2,2,2,2]", (4, 16), (5, 5), 64),
        ("strides=[2,2]", (32, 32), (5, 5), 64),
        ("dilations=[2,2]", (24, 24), (5, 5), 64),
        ("group=2", (20, 20), (5, 5), 32),
        ('auto_pad="SAME_UPPER"', (16, 16), (5, 5), 64),
    ],
)
def test_other_convolutions_stay_direct(conv, size, taps, inputs):
    assert not errors(conv, size, taps, inputs=inputs)[2]


def network(variant="signed"):
    first = [nn.Conv2d(3, 64, 1), PoLU(64, variant=variant), nn.MaxPool2d(3, 1, 1)]
    second = [nn.Conv2d(64, 96, 5, padding=2), PoLU(96, variant=variant)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 3)]
    return randomize(nn.Sequential(*first, *second, *head))


def has_fourier(package):
    nodes = onnx.load(package / "model.int8.onnx").graph.node
    return any(node.op_type == "QLinearMatMul" for node in nodes)


@pytest.mark.parametrize("variant", ["signed", "mirrored"])
def test_a_package_with_it_passes_the_gate(variant, data, tmp_path):
    example, folder = np.zeros((2, 3, 16, 16), np.float32), tmp_path / "p"
    polu_export.export(network(variant), example, folder, int8=True, data=data, max_drop=100)
    assert has_fourier(folder)
    assert polu_export.check(folder, data=data).passed


def test_compact_files_hold_no_transformed_kernel(cli, data, tmp_path):
    example, sizes = np.zeros((2, 3, 16, 16), np.float32), {}
    polu_export.export(network(), example, tmp_path / "p", int8=True, data=data, max_drop=100)
    flags = ("--int8", "--data", data, "--max-drop", 100, "--compact", "-o", tmp_path / "compact")
    assert cli(tmp_path / "p" / "model.onnx", *flags).code == 0
    for folder in ("p", "compact"):
        files = ("model.onnx", "model.fast.onnx", "model.int8.onnx")
        sizes[folder] = np.array([(tmp_path / folder / name).stat().st_size for name in files])
    assert (sizes["p"][1:] > 2 * sizes["compact"][1:]).all()
    assert (sizes["compact"] < 1.1 * sizes["compact"][0]).all()


def test_past_the_budget_it_goes_before_any_layer_is_kept_in_float(data, tmp_path, monkeypatch):
    layers = [nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Conv2d(3, 3, 5, padding=2), nn.ReLU()]
    means = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    for layer in layers[::2]:
        nn.init.dirac_(layer.weight)
        nn.init.zeros_(layer.bias)
    layers[0].weight.data = layers[0].weight.data.flip(0)  # The brightest colour names the class.
    monkeypatch.setattr(fourier, "_MAX_COST", np.inf)
    example = np.zeros((2, 3, 16, 16), np.float32)
    for least_range, expected in ((fourier._LEAST_RANGE, True), (1e4, False)):
        monkeypatch.setattr(fourier, "_LEAST_RANGE", least_range)  # The second leaves one code.
        result = polu_export.export(means, example, tmp_path / "p", int8=True, data=data).int8
        assert (has_fourier(tmp_path / "p"), result.kept_in_float) == (expected, ())
        assert result.int8_top1 > 95
