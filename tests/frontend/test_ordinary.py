"""Networks and files as other people have them."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from torch import nn

import polu_export
from benchmarks.networks import randomize
from polu_export import PoLU, PoluError, Predictor
from tests.helpers import normal

X = normal(3, 3, 9, 9)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 3, 3)
        self.block = nn.TransformerEncoderLayer(
            8, 2, 9, activation=PoLU(9, axis=-1), batch_first=True
        )

    def forward(self, x):
        tokens = self.block(self.patches(x).flatten(2).transpose(1, 2))
        return torch.einsum("ntc,ntc->nc", tokens, tokens.tanh())


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Linear(3, 4), nn.Linear(3, 5)

    def forward(self, x):
        return {"colour": self.one(x.mean((2, 3))), "shape": self.other(x.amax((2, 3)))}


NETWORKS = {
    "attention": Attention,
    "pools": lambda: nn.Sequential(
        nn.utils.weight_norm(nn.Conv2d(3, 4, 1)),
        nn.MaxPool2d(2, 2, 1, ceil_mode=True),
        nn.AdaptiveMaxPool2d(3),
        nn.AdaptiveAvgPool2d(2),
        nn.Conv2d(4, 5, 2),
    ),
    "a map": lambda: nn.Sequential(nn.Conv2d(3, 4, 3, 2), PoLU(4), nn.ConvTranspose2d(4, 2, 3, 2)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_it_exports_to_the_same_outputs(name, tmp_path):
    network = randomize(NETWORKS[name]())
    manifest = polu_export.export(network, X, tmp_path / "p")
    expected = network(torch.tensor(X)).detach().squeeze()
    np.testing.assert_allclose(Predictor(tmp_path / "p").logits(X), expected, atol=2e-3)
    assert manifest.variant == (None if name == "pools" else "signed")
    assert manifest.contract.task == ("features" if name == "a map" else "classes")


def test_one_of_several_outputs_must_be_named(tmp_path):
    with pytest.raises(PoluError, match="--output-key colour"):
        polu_export.export(Several(), X, tmp_path / "p")
    manifest = polu_export.export(Several(), X, tmp_path / "p", output_key="shape")
    assert manifest.contract.output_shape == (5,)


@pytest.mark.parametrize(
    ("opset", "signature", "body", "gain"),
    [
        (9, "float[1,9,9,3] x", "y = ReduceMean<axes=[1,2], keepdims=0>(x)", 1),
        (13, "uint8[N,3,9,9] x", "f = Cast<to=1>(x) y = GlobalAveragePool(f)", 255),
        (23, "float16[4,3,9,9] x", "m = GlobalAveragePool(x) y = Cast<to=1>(m)", 1),
        (
            17,
            "float[1,3,9,9] x",
            "s = Constant<value_ints=[3,1,81]>() r = Reshape(x, s) t = Transpose<perm=[1,0,2]>(r) "
            "y = ReduceMean<axes=[2], keepdims=0>(t)",
            1,
        ),
    ],
    ids=["channels last", "bytes", "float16", "a frozen batch"],
)
def test_onnx_files(tmp_path, opset, signature, body, gain):
    output = "float[?,3,1,1]" if "Global" in body else "float[?,3]"
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    text = f"{header} g ({signature}) => ({output} y) {{ {body} }}"
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    polu_export.export(tmp_path / "m.onnx", out_dir=tmp_path / "p")
    x = np.random.default_rng(0).integers(0, 256, (5, 3, 9, 9)).astype(np.float32) / 255
    np.testing.assert_allclose(
        Predictor(tmp_path / "p").logits(x), gain * x.mean((2, 3)), rtol=1e-5
    )


def test_a_model_that_ships_with_onnx(tmp_path):
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_shufflenet.onnx"
    contract = polu_export.export(path, out_dir=tmp_path / "p").contract
    assert (contract.output_shape, contract.values) == ((1000,), "probabilities")
