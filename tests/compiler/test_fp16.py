import numpy as np
import onnx
import pytest
import torch
from torch import nn

import polu_export
from benchmarks.networks import randomize
from polu_export import MismatchError, PoLU, Predictor
from polu_export.compiler import fp16
from tests.helpers import normal, parse, run


@pytest.fixture(scope="module")
def network():
    layers = [nn.Conv2d(3, 64, 3), PoLU(64), nn.Conv2d(64, 128, 3), PoLU(128)]
    return randomize(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Conv2d(128, 3, 1)))


def test_it_is_half_the_size_and_takes_and_gives_float32(network, data, tmp_path):
    options = {"fp16": True, "mean": 0, "std": 1, "data": data}
    manifest = polu_export.export(network, torch.zeros(1, 3, 8, 8), tmp_path / "p", **options)
    assert manifest.files["model.fp16.onnx"].size < 0.53 * manifest.files["model.onnx"].size
    graph = onnx.load(tmp_path / "p" / "model.fp16.onnx").graph
    assert {v.type.tensor_type.elem_type for v in [*graph.input, *graph.output]} == {1}
    assert manifest.accuracy["fp16"].agreement > 99
    x = np.abs(normal(4, 3, 8, 8)) / 5
    half, full = (Predictor(tmp_path / "p", file).logits(x) for file in ("fp16", "onnx"))
    assert 0 < np.abs(half - full).max() < 2e-3
    assert polu_export.check(tmp_path / "p").passed


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_weights_outside_the_range_of_float16_keep_their_digits(size):
    model, x = parse("y = MatMul(x, w)", (16,), w=normal(16, 4) * size), normal(2, 16, seed=1)
    np.testing.assert_allclose(run(fp16.halve(model), x), run(model, x), atol=5e-3 * size)


def test_a_wrong_file_fails_at_export_even_without_data(network, tmp_path, monkeypatch):
    monkeypatch.setattr(fp16, "_LARGEST", 2.0**-20)  # Only four bits are left.
    with pytest.raises(MismatchError, match=r"fp16\.onnx fails parity"):
        polu_export.export(network, torch.zeros(1, 3, 8, 8), tmp_path / "p", fp16=True)
