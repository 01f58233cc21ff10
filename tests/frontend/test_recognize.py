import io

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.nn.functional import gelu, relu, softplus

from polu_export import PoluError
from polu_export.frontend.passes import canonicalize
from polu_export.graph.tools import constant
from tests.helpers import canonical, normal, op_types, run

A = torch.tensor([0.2, 0.45, 0.7, 1.3]).reshape(1, 4, 1, 1)
SIGNED = [
    lambda x, a: torch.where(x >= 0, x, -(x.abs() ** a)),
    lambda x, a: torch.where(x > 0, x, -((-x) ** a)),
    lambda x, a: torch.where(x < 0, x.sign() * x.abs().pow(a), x),
    lambda x, a: (x >= 0).float() * x - (x < 0).float() * x.abs() ** a,
    lambda x, a: x * (x > 0) - (x * (x < 0)).abs() ** a,
    lambda x, a: relu(x) - relu(-x) ** a,
    lambda x, a: x.clamp(min=0) - (-x.clamp(max=0)) ** a.abs(),
    lambda x, a: relu(x) - relu(-x) ** a.clamp(0.3, 1.0),
    lambda x, a: relu(x) - relu(-x) ** softplus(a),
    lambda x, a: relu(x) - relu(-x).sqrt(),
    lambda x, a: relu(x) - relu(-x) ** 0.3,
    lambda x, a: torch.where(x >= 0, x, -torch.exp(a * torch.log(x.abs()))),
    lambda x, a: torch.max(x, torch.zeros_like(x)) - relu(-x) ** a.expand_as(x),
]
MIRRORED = [
    lambda x, a: torch.where(x >= 0, x, -x.sign() * x.abs() ** a),
    lambda x, a: relu(x) + relu(-x) ** a,
]
NEAR_MISSES = [
    lambda x, a: torch.where(x >= 0, x, -((x.abs() + 1e-12) ** a)),
    lambda x, a: relu(x) - (relu(-x) + 1e-6) ** a,
    lambda x, a: torch.where(x >= 0, x, -(x.abs().clamp(min=1e-20) ** a)),
    lambda x, a: torch.where(x >= 0, x, (1 - x.clamp(max=0)) ** -a - 1),
    lambda x, a: torch.where(x >= 0, x, -1.001 * x.abs() ** a),
]
UNRELATED = [
    lambda x, a: gelu(x, approximate="tanh"),
    lambda x, a: x / (x.pow(2).mean(1, keepdim=True) + 1).sqrt(),
    lambda x, a: x.sign() * x.abs() ** a,
]


class Spellings(nn.Module):
    def __init__(self):
        super().__init__()
        self.spellings = SIGNED + MIRRORED + NEAR_MISSES + UNRELATED
        self.convs = nn.ModuleList(nn.Conv2d(3, 4, 1) for _ in self.spellings)
        self.a = nn.Parameter(A)

    def forward(self, x):
        pairs = zip(self.spellings, self.convs, strict=True)
        return torch.cat([f(conv(x), self.a).flatten(1) for f, conv in pairs], 1)


@pytest.mark.parametrize("dynamo", [True, False])
def test_spellings_from_either_exporter(dynamo):
    torch.manual_seed(0)
    network, x = Spellings().eval(), torch.tensor(normal(2, 3, 4, 4))
    if dynamo:
        free = ({0: torch.export.Dim.AUTO},)
        # Unoptimised, or the exporter itself would drop the smallest epsilon.
        options = {"dynamic_shapes": free, "optimize": False, "verbose": False}
        plain = torch.onnx.export(network, (x,), **options).model_proto
    else:
        buffer, free = io.BytesIO(), {"x": {0: "n"}}
        torch.onnx.export(network, (x,), buffer, dynamo=False, input_names=["x"], dynamic_axes=free)
        plain = onnx.load_from_string(buffer.getvalue())
    result = canonicalize(ir.from_proto(plain))
    polus = [node for node in result.model.graph if node.op_type == "PoLU"]
    found = [node.attributes["mirrored"].value for node in polus]
    assert found == [0] * len(SIGNED) + [1] * len(MIRRORED)
    np.testing.assert_array_equal(constant(polus[0].inputs[1]).ravel(), A.ravel())
    assert len(result.near_misses) == len(NEAR_MISSES)
    onnx.checker.check_model(ir.to_proto(result.model), full_check=True)
    x = normal(3, 3, 4, 4, seed=1)
    np.testing.assert_allclose(run(result.model, x), network(torch.tensor(x)).detach(), atol=1e-4)


WHERE = "s = Abs(x) p = Pow(s, a) n = Neg(p) c = Less(x, z) w = Where(c, n, x) y = Flatten(w)"


def test_an_exponent_along_another_axis_is_left_alone():
    assert "PoLU" not in op_types(
        canonical(WHERE, (4, 4, 4), a=A.reshape(4, 1).numpy(), z=0.0).model
    )


def test_an_exponent_below_zero_is_refused():
    with pytest.raises(PoluError, match="must be above 0"):
        canonical(WHERE, (4,), a=[0.5, -0.5, 0.5, 0.5], z=0.0)
