import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

import polu_export
from benchmarks.networks import randomize
from polu_export import MismatchError, PoLU, Predictor
from polu_export.compiler import fp16
from polu_export.graph.tools import literal
from polu_export.parity.logits import logit_errors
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


def in_true_halves(model, x):
    """As a GPU runs it. onnxruntime's CPU provider would skip most roundings."""
    with np.errstate(divide="ignore"):
        return ReferenceEvaluator(ir.to_proto(model)).run(None, {model.graph.inputs[0].name: x})[0]


def types_of(model, op_type):
    return [node.inputs[0].dtype.name for node in model.graph if node.op_type == op_type]


def test_products_are_in_half_and_polu_is_not(network, tmp_path):
    manifest = polu_export.export(network, torch.zeros(1, 3, 8, 8), tmp_path / "p", fp16=True)
    model, golden = ir.load(tmp_path / "p" / "model.fp16.onnx"), np.load(tmp_path / "p/golden.npz")
    assert (types_of(model, "Conv"), types_of(model, "Log")) == (["FLOAT16"] * 3, ["FLOAT"] * 2)
    errors = logit_errors(in_true_halves(model, golden["input"]), golden["logits_fp16"])
    limits = manifest.parity.file("model.fp16.onnx").logits[0].limits
    assert np.median(errors) < limits.median
    assert errors.max() < limits.largest


def test_what_would_overflow_or_vanish_stays_in_float32():
    body = """a = MatMul(x, w) r = Relu(a) s = Mul(r, r) m = ReduceMean(s, last) e = Add(m, tiny)
              q = Sqrt(e) n = Div(r, q) b = MatMul(n, v) y = Relu(b)"""
    weights = {"w": normal(16, 16) * 100, "v": normal(16, 4), "tiny": 1e-12, "last": [-1]}
    model, x = parse(body, (16,), **weights), normal(8, 16, seed=1)
    half = fp16.halve(model, [x])
    assert types_of(half, "MatMul") + types_of(half, "Relu") == ["FLOAT16"] * 4
    assert types_of(half, "Mul") + types_of(half, "Add") == ["FLOAT"] * 2
    x[0] = 0
    np.testing.assert_allclose(in_true_halves(half, x), run(model, x), atol=0.02)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_weights_outside_the_range_of_float16_keep_their_digits(size):
    model, x = parse("y = MatMul(x, w)", (16,), w=normal(16, 4) * size), normal(2, 16, seed=1)
    np.testing.assert_allclose(
        in_true_halves(fp16.halve(model, [x]), x), run(model, x), atol=5e-3 * size
    )


def test_a_wrong_file_fails_at_export_even_without_data(network, tmp_path, monkeypatch):
    def coarsely(op, values, *dtype):
        return literal(op, np.round(values, 2), *dtype)

    monkeypatch.setattr(fp16, "literal", coarsely)
    with pytest.raises(MismatchError, match=r"fp16\.onnx fails parity"):
        polu_export.export(network, torch.zeros(1, 3, 8, 8), tmp_path / "p", fp16=True)
