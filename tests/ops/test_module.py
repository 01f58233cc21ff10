import copy
import io

import numpy as np
import pytest
import torch

from polu_export import PoLU
from polu_export.runtime.backends.onnx import Session
from polu_ops import VARIANTS, reference
from tests.helpers import normal

EXPONENTS = np.array([0.05, 0.4, 2.0], np.float32)


def make(**options):
    module = PoLU(3, **options)
    module.raw_exponent.data = torch.tensor(EXPONENTS)
    return module


def test_the_reference_by_hand():
    x = [-9.0, -0.25, 0.0, 4.0]
    assert reference.polu(x, 0.5, "signed").tolist() == [-3, -0.5, 0, 4]
    assert reference.polu(x, 0.5, "mirrored").tolist() == [3, 0.5, 0, 4]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_gradients_match_finite_differences(variant):
    x, a, h = np.array([-2.0, -0.3, 0.7]), 0.4, 1e-6
    by_x, by_a = reference.gradients(x, a, variant)
    f = lambda x, a: reference.polu(x, a, variant)  # noqa: E731
    np.testing.assert_allclose(by_x, (f(x + h, a) - f(x - h, a)) / (2 * h), rtol=1e-6)
    np.testing.assert_allclose(by_a, (f(x, a + h) - f(x, a - h)) / (2 * h), rtol=1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("max_slope", [None, 4.0])
@pytest.mark.parametrize("shape", [(50, 3), (4, 3, 5), (2, 3, 3, 3)])
def test_values_and_gradients_follow_the_reference(variant, max_slope, shape):
    module, values = make(variant=variant, max_slope=max_slope), normal(*shape) ** 3
    x, a = torch.tensor(values, requires_grad=True), EXPONENTS.reshape(3, *[1] * (len(shape) - 2))
    y = module(x)
    y.sum().backward()
    by_x, by_a = reference.gradients(values, a, variant)
    np.testing.assert_allclose(y.detach(), reference.polu(values, a, variant), rtol=1e-5)
    np.testing.assert_allclose(x.grad, by_x.clip(-4, 4) if max_slope else by_x, rtol=1e-5)
    by_channel = np.moveaxis(by_a, 1, 0).reshape(3, -1).sum(1)
    np.testing.assert_allclose(module.raw_exponent.grad, by_channel, rtol=1e-4)


@pytest.mark.parametrize("max_slope", [None, 4.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gradients_are_finite_around_zero(max_slope, dtype):
    module = make(max_slope=max_slope)
    x = torch.tensor([0.0, -0.0, -1e-45, -1e-38, -1e-7, 1e-45], dtype=dtype)[:, None].repeat(1, 3)
    module(x.requires_grad_()).sum().backward()
    assert x.grad.isfinite().all()
    assert module.raw_exponent.grad.isfinite().all()


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_exponents_stay_above_zero_and_can_come_back(optimizer):
    module = PoLU(2)
    steps = optimizer(module.parameters(), lr=5.0)

    def push(sign):
        steps.zero_grad()
        (sign * module(torch.full((1, 2), -3.0))).sum().backward()
        steps.step()

    push(-1)
    assert (module.exponent > 0).all()
    assert (module.state_dict()["raw_exponent"] > 0).all()
    steps = optimizer(module.parameters(), lr=0.1)
    push(1)
    assert (module.exponent > 0.05).all()


def test_a_fixed_exponent_is_no_parameter():
    assert list(PoLU(learnable=False).parameters()) == []


def test_weights_of_the_other_variant_are_refused():
    with pytest.raises(RuntimeError, match="other variant"):
        PoLU(3).load_state_dict(PoLU(3, variant="mirrored").state_dict())


@pytest.mark.parametrize(
    "bad", [{"exponent": 0}, {"variant": "x"}, {"max_slope": 0}, {"channels": 0}]
)
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        PoLU(**bad)


def through_onnx(dynamo):
    def wrap(module, x):
        if dynamo:
            content = torch.onnx.export(module, (x,), verbose=False).model_proto.SerializeToString()
        else:
            torch.onnx.export(module, (x,), buffer := io.BytesIO(), dynamo=False)
            content = buffer.getvalue()
        return lambda x: torch.tensor(Session(content)(x.numpy()))

    return wrap


def through_script(module, _):
    torch.jit.save(torch.jit.script(module), buffer := io.BytesIO())
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda module, _: copy.deepcopy(module),
        lambda module, _: torch.compile(module, fullgraph=True, backend="aot_eager"),
        through_script,
        through_onnx(True),
        through_onnx(False),
    ],
    ids=["deepcopy", "compile", "script", "onnx", "legacy onnx"],
)
def test_it_survives_the_users_own_tools(wrap):
    x = torch.tensor(normal(2, 3, 3, 3))
    expected = reference.polu(x.numpy(), EXPONENTS[:, None, None], "mirrored")
    np.testing.assert_allclose(
        wrap(make(variant="mirrored").eval(), x)(x).detach(), expected, rtol=1e-5
    )


@pytest.mark.parametrize("tool", ["fx", "func", "export", "script"])
def test_a_copy_that_can_be_trained_keeps_the_cap(tool):
    layer, x = PoLU(2, max_slope=3.0), torch.tensor([[-1e-6, -4.0]] * 2, requires_grad=True)
    if tool == "func":
        slopes = torch.func.vmap(torch.func.grad(lambda row: layer(row[None]).sum()))(x)
    else:
        make = {
            "fx": torch.fx.symbolic_trace,
            "export": lambda module: torch.export.export(module, (x,)).module(),
            "script": torch.jit.script,
        }[tool]
        (slopes,) = torch.autograd.grad(make(layer)(x).sum(), x)
    torch.testing.assert_close(slopes, torch.tensor([[3.0, 0.25]] * 2))


def test_second_derivatives():
    x = torch.tensor([[-2.0, -0.5, 1.5]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(PoLU(3, 0.7, max_slope=None).double(), x)


def test_torch_compile_is_given_the_fused_form():
    graphs = []
    compiled = torch.compile(PoLU(3), backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.ones(2, 3, requires_grad=True))
    assert ["autograd_function_apply" in graph.code for graph in graphs] == [True]
