"""Attention, norms and the other operators of transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import polu_export
from benchmarks.networks import randomize
from polu_export.runtime.backends.native import Library
from tests.compiler.native.test_graphs import VARIANTS, relative_error
from tests.helpers import UNIT, native_library, normal, parse, run

SPLIT = """t = Reshape(x, heads) u = Transpose<perm=[3,0,1,4,2,5]>(t) q = Gather(u, i0)
    k0 = Gather(u, i1) k = Transpose<perm=[0,1,2,4,3]>(k0) v = Gather(u, i2)"""
# Each has its body, the windows, tokens, heads and channels of a head, and its fused kernels.
ATTENTIONS = {
    "scaled factors": ("a = Mul(q, s) b = Mul(k, s) c = MatMul(a, b)", (1, 37, 2, 32), 1),
    "windows with a mask": (
        "a = MatMul(q, k) b = Add(a, bias) d = Div(b, s) c = Add(mask, d)",
        (3, 7, 2, 20),
        1,
    ),
    "fewer keys than a tile": ("c = MatMul(q, k)", (1, 3, 1, 16), 1),
    "a step that is not fused": ("a = MatMul(q, k) c = Tanh(a)", (2, 18, 2, 5), 0),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name, monkeypatch):
    scores, (windows, tokens, heads, size), fused = ATTENTIONS[name]
    hidden = (normal(windows, 1, tokens, tokens) > 0) & ~np.eye(tokens, dtype=bool)
    given = {f"i{i}": np.array(i) for i in range(3)} | {
        "heads": np.array([-1, windows, tokens, 3, heads, size]),
        "s": np.float32(0.6),
        "bias": normal(heads, tokens, tokens),
        "mask": np.where(hidden, -np.inf, 0),
    }
    body = f"{SPLIT} {scores} p = Softmax<axis=-1>(c) y = MatMul(p, v)"
    x = normal(2, windows, tokens, 3 * heads * size)
    model = parse(body, x.shape[1:], **given)
    expected, content = run(model, x, "none"), native_library(model)
    for variant in VARIANTS:
        monkeypatch.setenv("POLU_NATIVE_CPU", variant)
        library = Library(bytes(bytearray(content)), 2)
        assert relative_error(library(x), expected) < 2e-6
    cores = Counter(stage.core for stage in library.description.stages)
    assert (cores["Attention"], cores["Matrices"]) == (fused, 2 - 2 * fused)


OTHERS = {
    "layer norm": "t = Transpose<perm=[0,2,3,1]>(x) y = LayerNormalization(t, gain, gain)",
    "group norm": "t = Reshape(x, groups) y = InstanceNormalization(t, three, three)",
    "length": "y = ReduceL2(x, sides)",
    "resize": 't = Resize<mode="linear">(x, "", by) y = Resize<mode="nearest">(t, "", by)',
}


@pytest.mark.parametrize("name", OTHERS)
def test_values_far_from_zero(name):
    """A variance that is taken as a difference of squares would lose most of its digits here."""
    given = {
        "gain": normal(18),
        "three": normal(3),
        "groups": np.array([0, 3, -1]),
        "sides": np.array([2, 3]),
        "by": np.array([1, 1, 1.5, 0.7]),
    }
    model, x = parse(OTHERS[name], (18, 17, 19), **given), 100 + normal(1, 18, 17, 19)
    expected = run(model, x, "none")
    if name == "layer norm":  # Older releases of onnxruntime have that very fault.
        last = np.moveaxis(x, 1, -1).astype(np.float64)
        centred = last - last.mean(-1, keepdims=True)
        expected = (centred / np.sqrt(last.var(-1, keepdims=True) + 1e-5) + 1) * given["gain"]
    assert relative_error(Library(native_library(model), 1)(x), expected) < 1e-4


@pytest.mark.parametrize(("key", "limit"), [("native", 1e-6), ("native-int", 3e-4)])
def test_gelu_and_silu_everywhere(key, limit):
    body = """d = Div(x, root) e = Erf(d) f = Add(e, one) g = Mul(half, f) gelu = Mul(x, g)
        s = Sigmoid(x) silu = Mul(s, x) y = Concat<axis=1>(gelu, silu)"""
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    x = np.append(np.linspace(-20, 20, 1022), [-1e6, 1e6]).astype(np.float32).reshape(1, 16, 8, 8)
    model = parse(body, x.shape[1:], **numbers)
    found = Library(native_library(model, [x] * (key != "native"), key), 1)(x)
    exact = [curve(torch.tensor(x).double()) for curve in (nn.GELU(), nn.SiLU())]
    np.testing.assert_allclose(found, torch.cat(exact, 1), rtol=limit, atol=limit)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 64, 4, 4), nn.Linear(64, 3)
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in range(2))
        self.qkv, self.mix = nn.Linear(64, 192), nn.Linear(64, 64)
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(
            nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )
        return self.head((x + self.mlp(self.norms[1](x))).mean(1))


def test_a_transformer_passes_the_gate_in_every_library(data, tmp_path):
    torch.manual_seed(0)
    flags = {"native": True, "int8": True, "int16": True, "data": data, "max_drop": 100}
    network = randomize(Transformer())
    polu_export.export(network, torch.zeros(1, 3, 16, 16), tmp_path / "p", **flags, **UNIT)
    for key, dtype in (("native", "float32"), ("native-int16", "int16"), ("native-int", "uint8")):
        stages = Library((tmp_path / "p" / f"model.{key}.so").read_bytes(), 1).description.stages
        kinds = Counter((stage.core, stage.dtype) for stage in stages)
        assert kinds["Attention", "float32"] == 1
        assert kinds["Product", dtype] >= 4
    assert polu_export.check(tmp_path / "p", native=True).passed


def test_each_token_has_its_own_step():
    """So a quiet token keeps its digits, and one that is louder than any before is not clipped."""
    model, x = parse("a = MatMul(x, w) y = Relu(a)", (5, 64), w=normal(64, 64)), normal(8, 5, 64)
    library = Library(native_library(model, [x], "native-int"), 1)
    assert "uint8" in {stage.dtype for stage in library.description.stages}
    x = x * np.float32([1e-4, 1, 1e4, 1, 1])[:, None]
    for found, expected in zip(
        library(x).swapaxes(0, 1), run(model, x).swapaxes(0, 1), strict=True
    ):
        assert relative_error(found, expected) < 0.03


def test_16_bits_are_only_for_a_library(checkpoint, refused, tmp_path):
    refused("--int16 applies only with --native", checkpoint, "--int16", "-o", tmp_path / "p")
