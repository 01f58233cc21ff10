"""`check` on a file that another tool exported."""

import copy

import pytest
import torch

import polu_export
from benchmarks.networks import by_hand, plain_export, replace_polus
from tests.helpers import normal


@pytest.fixture
def theirs(model, tmp_path):
    def write(change=lambda network: None):
        change(network := copy.deepcopy(model).requires_grad_(False))
        content = plain_export(replace_polus(network, by_hand), normal(2, 3, 16, 16))
        (tmp_path / "theirs.onnx").write_bytes(content)
        return tmp_path / "theirs.onnx"

    return write


def test_a_right_file_passes_layer_by_layer(theirs, checkpoint, refused):
    (file,) = polu_export.check(path := theirs(), checkpoint).files
    assert (file.problem, len(file.layers) > 16) == (None, True)
    refused("pass --against", "check", path)


@pytest.mark.parametrize(
    ("change", "layer"),
    [
        (lambda n: n.features.act5.raw_exponent[3].mul_(1.01), "features.act5"),
        (
            lambda n: n.features.conv4.weight.copy_(n.features.conv4.weight.flip(3)),
            "features.conv4",
        ),
        (lambda n: n.features.__setattr__("act2", torch.nn.ReLU()), "features.act2"),
    ],
)
def test_the_first_wrong_layer_is_named(theirs, checkpoint, cli, change, layer):
    result = cli("check", theirs(change), "--against", checkpoint)
    assert result.code == 1
    assert f"first wrong layer is {layer}" in result.out
