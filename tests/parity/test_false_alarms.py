"""A correct file passes, and the allowance for rounding hides no fault."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import polu_export
from benchmarks.random_networks import random_network
from polu_export import MismatchError, PoLU, PoluError
from polu_export.compiler import job
from polu_export.compiler.fast import make_fast
from tests.helpers import UNIT

EXAMPLE = torch.zeros(2, 3, 8, 8)


def small(*middle, channels=3):
    torch.manual_seed(0)
    end = nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(nn.Conv2d(channels, 8, 3), *middle, *end).eval()


@pytest.mark.parametrize("seed", [*range(12), 30, 82, 93, 119, 160])
def test_random_networks(seed, tmp_path):
    """The later seeds have terms that cancel, long sums and a layer of zeros."""
    (network, x), native = random_network(seed), seed % 4 == 0 or seed > 12
    polu_export.export(network, x, tmp_path / "p", fp16=True, native=native, **UNIT)
    assert polu_export.check(tmp_path / "p", native=native).passed


def test_polu_after_a_max_pool(tmp_path):
    manifest = polu_export.export(
        small(nn.MaxPool2d(2), PoLU(8)), EXAMPLE, tmp_path / "p", native=True
    )
    assert "2" in [layer.name for layer in manifest.parity.file("model.native.so").layers]


@pytest.mark.parametrize(
    ("activation", "gain", "shift"), [(nn.ELU, 5e-4, 0), (nn.GELU, 1, -4), (nn.Softplus, 1, -9)]
)
def test_an_activation_with_small_outputs(activation, gain, shift, tmp_path, monkeypatch):
    network = small(activation())
    network[0].weight.data *= gain
    network[0].bias.data = gain * network[0].bias.data + shift
    assert polu_export.export(network, EXAMPLE, tmp_path / "p", native=True).parity.passed

    def with_a_fault(model, compact):
        model = model.clone()
        bias = model.graph.initializers["2.bias"]
        bias.const_value = ir.tensor(bias.const_value.numpy() * np.float32(1.001))
        return make_fast(model)

    monkeypatch.setattr(job, "make_fast", with_a_fault)
    with pytest.raises(MismatchError, match="first wrong layer is 2"):
        polu_export.export(network, EXAMPLE, tmp_path / "q")


def test_a_grey_network_that_takes_bytes_of_colour_photos(data, tmp_path):
    network, example = small(nn.ReLU(), channels=1), EXAMPLE[:, :1]
    polu_export.export(network, example, tmp_path / "p", input="uint8", data=data, **UNIT)
    assert polu_export.check(tmp_path / "p", data=data).passed


def save_as(kind, network, path):
    if kind == "pt2":
        batch = ({0: torch.export.Dim("batch")},)
        torch.export.save(torch.export.export(network, (EXAMPLE,), dynamic_shapes=batch), path)
    elif kind == "torchscript":
        torch.jit.script(network).save(path)
    else:
        torch.onnx.export(network, (EXAMPLE[:1],), path, dynamo=False)
    return path


@pytest.mark.parametrize("kind", ["pt2", "torchscript", "onnx"])
def test_the_same_network_in_another_format(kind, tmp_path):
    network, package = small(nn.BatchNorm2d(8), PoLU(8), nn.MaxPool2d(2)), tmp_path / "p"
    polu_export.export(network, EXAMPLE, package, mean=0.5, std=0.25, native=True)
    for source in (save_as(kind, network, tmp_path / f"own.{kind}"), package / "model.onnx"):
        report = polu_export.check(package, against=source, native=True)
        assert report.passed, report.problems
        assert {"0", "2", "4"} <= {layer.name for layer in report.file("model.onnx").layers}
    network[2].raw_exponent.data[3] *= 1.01
    other = polu_export.check(package, against=save_as(kind, network, tmp_path / f"other.{kind}"))
    assert other.file("model.onnx").first_fault.name == "2"


def test_a_size_that_the_graph_holds_as_a_constant_names_the_flag(tmp_path):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(3), nn.Flatten())
    with pytest.raises(PoluError, match="drop --dynamic-size"):
        polu_export.export(network, torch.zeros(1, 3, 16, 16), tmp_path / "p", dynamic_size=True)


def test_a_pool_in_ceil_mode_logs_nothing(tmp_path, capfd):
    network = small(nn.AvgPool2d(2, 2, 1, ceil_mode=True))
    polu_export.export(network, torch.zeros(2, 3, 7, 7), tmp_path / "p")
    assert "Traceback" not in capfd.readouterr().err
