"""An ONNX file that onnxruntime runs exports, and what it says of itself is believed."""

import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image
from torch import nn

import polu_export
from polu_export import PoluError, PoluWarning, Predictor
from tests.helpers import UNIT

RED, RGB = Image.new("RGB", (8, 8), "red"), ("red", "green", "blue")
X = np.random.default_rng(1).random((5, 3, 8, 8), np.float32)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, padding=1)
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 4)
        self.head.weight.data *= 5

    def forward(self, x):
        x = self.first(x).relu()
        x = nn.functional.adaptive_avg_pool2d(nn.functional.gelu(x + self.second(x)), 1)
        return self.head(self.norm(x.view(x.size(0), -1))).softmax(1)


def saved(network, path, free=False, **notes):
    axes = {"x": {0: "n"}} if free else None
    options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": 14, "dynamo": False}
    torch.onnx.export(network.eval(), (torch.zeros(1, 3, 8, 8),), path, **options)
    onnx.helper.set_model_props(model := onnx.load(path), notes)
    onnx.save(model, path)
    return path


def by_colour(order, gain=1.0):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    network[2].weight.data = gain * torch.eye(3)[order]
    return network


def written(path, body, gives, takes="float", **weights):
    header = '<ir_version: 8, opset_import: ["" : 15, "ai.onnx.ml" : 1]>'
    model = onnx.parser.parse_model(f"{header} g ({takes}[n,3,8,8] x) => ({gives}) {{ {body} }}")
    weights = {"w": 12 * np.eye(3, 100, dtype="f4"), "step": np.float32(1 / 256)} | weights
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(v), k) for k, v in weights.items()
    )
    onnx.save(model, path)
    return path


class Calibration:
    def __init__(self):
        self.inputs = iter(np.random.default_rng(0).random((20, 1, 3, 8, 8), np.float32))

    def get_next(self):
        return next(({"x": x} for x in self.inputs), None)


def static(form):
    settings = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    return lambda old, new: quantization.quantize_static(
        old, new, Calibration(), quantization.QuantFormat[form], **settings
    )


def optimised(level):
    def convert(old, new):
        options = ort.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(new), 4
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
        ort.InferenceSession(old, options)

    return convert


TOOLS = {
    "QDQ": static("QDQ"),
    "QOperator": static("QOperator"),
    "dynamic": lambda old, new: quantization.quantize_dynamic(
        old, new, weight_type=quantization.QuantType.QUInt8
    ),
    "extended": optimised("ORT_ENABLE_EXTENDED"),
    "all": optimised("ORT_ENABLE_ALL"),
    "float16": lambda old, new: onnx.save(
        convert_float_to_float16(onnx.load(old), keep_io_types=True), new
    ),
}


@pytest.mark.parametrize("free", [False, True], ids=["batch of 1", "any batch"])
@pytest.mark.parametrize("tool", TOOLS)
def test_what_onnxruntimes_own_tools_write(tool, free, tmp_path):
    torch.manual_seed(0)
    TOOLS[tool](saved(Small(), tmp_path / "plain.onnx", free), path := tmp_path / "own.onnx")
    contract = polu_export.export(path, out_dir=tmp_path / "p", **UNIT).contract
    assert (contract.task, contract.values) == ("classes", "probabilities")
    session = ort.InferenceSession(path)
    for x in X[:, None]:
        found = Predictor(tmp_path / "p").logits(x)
        atol = 0.01 if tool == "float16" else 1e-5
        np.testing.assert_allclose(found, session.run(None, {"x": x})[0], atol=atol)
    assert polu_export.check(tmp_path / "p").passed
    assert polu_export.check(tmp_path / "p", against=path).passed


def test_a_quantised_file_is_held_to_its_source_and_not_quantised_again(tmp_path, refused):
    for seed in (0, 1):
        torch.manual_seed(seed)
        TOOLS["QDQ"](saved(Small(), tmp_path / "plain.onnx"), tmp_path / f"{seed}.onnx")
    polu_export.export(tmp_path / "0.onnx", out_dir=tmp_path / "p", **UNIT)
    assert not polu_export.check(tmp_path / "p", against=tmp_path / "1.onnx").passed
    refused("quantised already", tmp_path / "0.onnx", "--fp16", "-o", tmp_path / "q")


ODDS = "m = GlobalAveragePool(x) r = Flatten(m) s = MatMul(r, w) p = Softmax(s)"


@pytest.mark.parametrize(
    ("end", "gives"),
    [
        ("q = QuantizeLinear(p, step) y = DequantizeLinear(q, step)", "float[n,100] y"),
        ("q = QuantizeLinear(p, step) y = Identity(q)", "uint8[n,100] y"),
        ("d = Div(p, step) q = Round(d) y = Mul(q, step)", "float[n,100] y"),
        ("h = Cast<to=10>(p) y = Cast<to=1>(h)", "float[n,100] y"),
        (
            f"y = ai.onnx.ml.ZipMap<classlabels_int64s={[*range(100)]}>(p)",
            "seq(map(int64, float)) y",
        ),
    ],
    ids=["dequantised", "bytes", "rounded", "halves", "maps"],
)
def test_a_rounded_softmax_is_not_applied_twice(end, gives, tmp_path):
    path = written(tmp_path / "own.onnx", f"{ODDS} {end}", gives)
    assert polu_export.export(path, out_dir=tmp_path / "p", **UNIT).contract.task == "classes"
    assert Predictor(tmp_path / "p").predict(RED)[0].probability == pytest.approx(0.998, abs=0.003)


def test_percentages_and_indices_are_not_taken_for_logits(tmp_path):
    path = written(
        tmp_path / "a.onnx", f"{ODDS} y = Mul(p, k)", "float[n,100] y", k=np.float32(100)
    )
    with pytest.raises(PoluError, match="--regression"):
        polu_export.export(path, out_dir=tmp_path / "p", **UNIT)
    assert (
        polu_export.export(path, out_dir=tmp_path / "p", regression=True).contract.task
        == "features"
    )
    path = written(tmp_path / "b.onnx", f"{ODDS} y = ArgMax<axis=1, keepdims=0>(p)", "int64[n] y")
    assert polu_export.export(path, out_dir=tmp_path / "q", **UNIT).contract.task == "features"
    assert Predictor(tmp_path / "q").logits(np.eye(3, dtype="f4")[[2], :, None, None] * X[:1]) == 2


def test_a_file_that_takes_signed_bytes(tmp_path):
    body = f"f = DequantizeLinear(x, step, zero) {ODDS.replace('(x)', '(f)')} y = Identity(p)"
    path = written(tmp_path / "own.onnx", body, "float[n,100] y", "int8", zero=np.int8(-128))
    polu_export.export(path, out_dir=tmp_path / "p", mean=128 / 255, std=1 / 255)
    assert Predictor(tmp_path / "p").predict(RED)[0].probability == pytest.approx(0.999, abs=0.001)


@pytest.mark.parametrize("declared", [False, True])
def test_bgr_and_the_range_of_pixels(declared, tmp_path):
    notes = {"Image.BitmapPixelFormat": "Bgr8", "image.nominalpixelrange": "NominalRange_0_255"}
    path = saved(by_colour([2, 1, 0], 1 / 255), tmp_path / "own.onnx", **notes if declared else {})
    flags = {} if declared else {"bgr": True, "mean": 0, "std": 1 / 255}
    polu_export.export(path, out_dir=tmp_path / "p", classes=RGB, **flags)
    assert polu_export.check(tmp_path / "p", against=path).passed
    polu_export.export(tmp_path / "p" / "model.onnx", out_dir=tmp_path / "again")
    for name in ("p", "again"):
        np.testing.assert_allclose(Predictor(tmp_path / name).logits(X), X.mean((2, 3)), atol=1e-5)


def test_bgr_in_a_torch_network_takes_its_mean_in_rgb(tmp_path):
    flags = {"bgr": True, "mean": [0.1, 0.2, 0.3], "std": 1, "native": True}
    polu_export.export(by_colour([2, 1, 0]), X, tmp_path / "p", **flags)
    found = Predictor(tmp_path / "p", "native").logits(X)
    np.testing.assert_allclose(found, X.mean((2, 3)) - flags["mean"], atol=1e-5)


@pytest.mark.parametrize(
    "notes",
    [{"names": str(dict(enumerate(RGB)))}, {"labels": json.dumps(RGB)}, {"classes": ",".join(RGB)}],
)
def test_class_names_in_the_metadata(notes, tmp_path):
    path = saved(by_colour([0, 1, 2]), tmp_path / "own.onnx", **notes)
    assert polu_export.export(path, out_dir=tmp_path / "p").contract.classes == RGB


@pytest.mark.parametrize("names", ["['a', 'b']", "{broken"])
def test_names_that_do_not_fit_are_left_out_aloud(names, tmp_path):
    path = saved(by_colour([0, 1, 2]), tmp_path / "own.onnx", names=names)
    with pytest.warns(PoluWarning, match="names"):
        assert polu_export.export(path, out_dir=tmp_path / "p").contract.classes is None


@pytest.mark.parametrize(
    "scale", [{"mean": 0, "std": 255}, {"mean": 0.45, "std": 58}, {"mean": 128}]
)
def test_a_scale_for_pixels_up_to_255_is_refused(scale, tmp_path):
    with pytest.raises(PoluError, match="255"):
        polu_export.export(by_colour([0, 1, 2]), X, tmp_path / "p", **scale)
