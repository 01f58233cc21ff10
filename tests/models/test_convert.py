"""`convert` keeps a trained network's answers."""

import onnx
import pytest
import torch
from torch import nn

import polu_export
from benchmarks.networks import randomize
from polu_export import PoLU, PoluError, convert
from polu_export.api.inspect import describe

X = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 8


def network(*activations):
    torch.manual_seed(0)
    layers = [layer for act in activations for layer in (nn.Conv2d(3, 3, 3, padding=1), act)]
    return randomize(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)))


def test_rectifiers_keep_their_answers_and_others_are_named():
    source = network(nn.ReLU6(), nn.GELU(), nn.ReLU(inplace=True))
    with pytest.warns(UserWarning, match="left 1 GELU"):
        converted = convert(source)
    torch.testing.assert_close(converted(X), source(X), atol=5e-3, rtol=0)
    plain = convert(source, keep_answers=False)
    assert [type(layer) for layer in plain[1:6:2]] == [PoLU] * 3
    with pytest.raises(PoluError, match="only 1 SiLU"):
        convert(network(nn.SiLU()))


def test_the_scale_is_folded_away_and_inspect_shows_the_disguise(tmp_path):
    shares = []
    for keep in (True, False):
        converted = convert(network(nn.ReLU(), nn.ReLU()), keep_answers=keep)
        polu_export.export(converted, X, tmp_path / "p", mean=0.5, std=0.2)
        assert "Mul" not in {n.op_type for n in onnx.load(tmp_path / "p" / "model.onnx").graph.node}
        shares.append([layer.negative_share for layer in describe(tmp_path / "p").exponents])
    assert max(shares[0]) < 0.05 < 0.2 < min(shares[1])


def test_functions_are_replaced_in_a_network_that_depends_on_its_mode():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 5, 1)

        def forward(self, x):
            return torch.relu(self.conv(x))

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def forward(self, x):
            return self.block(x) * (2 if self.training else 1)

    converted = convert(Outer(), X)
    assert len(converted.block.polu1.exponent) == 5
    torch.testing.assert_close(converted(X), 2 * converted.eval()(X))


@pytest.mark.parametrize("exponent", [0.25, 0.5, 0.75])
def test_small_activations_keep_their_answers_with_any_exponent(exponent):
    """A power stands out most near zero, and published ResNets have layers of about 0.1."""
    source = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.ReLU())
    expected, found = source(X / 50), convert(source, exponent=exponent)(X / 50)
    assert (found - expected).norm() < 3e-4 * expected.norm()


def test_an_exponent_that_cannot_start_as_relu_is_refused():
    with pytest.raises(PoluError, match=r"exponent of at most 0\.75"):
        convert(network(nn.ReLU()), exponent=0.9)
    assert convert(network(nn.ReLU()), exponent=0.9, keep_answers=False)[1].log_scale is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_converted_network_runs_in_16_bits(dtype):
    source = network(nn.ReLU(), nn.ReLU())
    with torch.no_grad():
        found = convert(source).to(dtype)(X.to(dtype))
        torch.testing.assert_close(found.float(), source(X), atol=0.03, rtol=0)
