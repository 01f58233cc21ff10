"""Each rule keeps the function, fires where it is valid and nowhere else."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from polu_export.compiler.fast import input_scale, make_fast, pointwise, pooling, winograd
from polu_export.graph.rules import rewrites, transformed
from polu_export.graph.tools import serialize
from tests.helpers import normal, op_types, parse, run

A = np.linspace(0.2, 0.9, 4)[:, None, None]
EDGES = [pooling.MaxPoolEdges, pooling.AveragePoolEdges]
POLU = "polu.PoLU<mirrored=0>"


def rewritten(rules, body, shape, **weights):
    before = parse(body, shape, **weights)
    after = transformed(before, [rewrites(*rules)]) if rules else make_fast(before)
    x = normal(3, *shape, seed=9)
    expected = run(before, x, level="none")
    np.testing.assert_allclose(run(after, x), expected, atol=5e-5 * np.abs(expected).max())
    return after


@pytest.mark.parametrize(("mirrored", "first"), [(0, "MaxPool"), (1, "PoLU")])
def test_max_pool_goes_before_signed_polu_only(mirrored, first):
    body = f"p = polu.PoLU<mirrored={mirrored}>(x, a) y = MaxPool<kernel_shape=[2,2]>(p)"
    assert op_types(rewritten([pooling.MaxPoolFirst], body, (4, 5, 5), a=A))[0] == first


@pytest.mark.parametrize(
    ("mirrored", "window", "fires"),
    [
        (1, "strides=[2,2]", True),
        (1, "strides=[2,3], pads=[1,1,0,2], ceil_mode=1", True),
        (1, "strides=[1,1]", False),
        (0, "strides=[2,2]", False),
    ],
)
def test_mirrored_polu_goes_after_the_pools_of_both_extremes(mirrored, window, fires):
    body = f"p = polu.PoLU<mirrored={mirrored}>(x, a) y = MaxPool<kernel_shape=[3,3], {window}>(p)"
    after = rewritten([pooling.ExtremesFirst], body, (4, 9, 10), a=A)
    assert op_types(after).count("MaxPool") == 1 + fires


def test_max_pool_stays_when_the_activation_has_another_use():
    body = f"p = {POLU}(x, a) m = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(p) y = Add(m, p)"
    assert op_types(rewritten([pooling.MaxPoolFirst], body, (4, 5, 5), a=A))[0] == "PoLU"


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("size", [(7, 7), (8, 8), (6, 9)])
@pytest.mark.parametrize("pad", [0, 1])
def test_ceil_mode_becomes_padding(pool, size, pad):
    body = f"y = {pool}<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, pads=[{pad},0,{pad},0]>(x)"
    assert "ceil_mode" not in rewritten(EDGES, body, (2, *size)).graph[0].attributes


def test_ceil_mode_stays_when_padding_counts():
    body = "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, pads=[1,1,1,1], count_include_pad=1>(x)"  # noqa: E501
    assert "ceil_mode" in rewritten(EDGES, body, (2, 8, 8)).graph[0].attributes


@pytest.mark.parametrize(("scale", "folded"), [(A, True), (A.ravel(), False)])
def test_only_a_scale_per_channel_folds(scale, folded):
    body = "d = Div(x, s) y = Conv<pads=[1,1,1,1]>(d, w)"
    after = rewritten([input_scale.FoldInputScale], body, (4, 4, 4), s=scale, w=normal(5, 4, 3, 3))
    assert ("Div" not in op_types(after)) == folded


@pytest.mark.parametrize(
    ("attributes", "inputs", "fires"),
    [
        ("", 4, True),
        ("<strides=[2,2]>", 4, False),
        ("<pads=[1,1,1,1]>", 4, False),
        ("<group=2>", 2, False),
    ],
)
def test_pointwise_convolutions(attributes, inputs, fires):
    body = f"c = Conv{attributes}(x, w, b) y = {POLU}(c, a)"
    after = rewritten(
        [pointwise.PointwiseAsGemm], body, (4, 3, 5), w=normal(4, inputs, 1, 1), b=normal(4), a=A
    )
    assert ("Gemm" in op_types(after)) == fires


@pytest.mark.parametrize(
    ("taps", "size", "attributes", "fires"),
    [
        (5, (16, 16), "pads=[2,2,2,2]", True),
        (5, (17, 22), "pads=[0,1,2,3]", True),
        (5, (16, 16), 'auto_pad="SAME_UPPER"', True),
        (5, (8, 9), "pads=[2,2,2,2]", True),
        (3, (15, 18), "pads=[1,1,1,1]", True),
        (3, (8, 8), "pads=[1,1,1,1]", False),
        (3, (4, 4), "pads=[1,1,1,1]", False),
        (5, (40, 40), "strides=[2,2]", False),
        (5, (30, 30), "dilations=[2,2]", False),
        (7, (24, 24), "group=1", False),
    ],
)
def test_winograd(taps, size, attributes, fires):
    weights = {"w": normal(64, 96, taps, taps), "b": normal(64)}
    after = rewritten(
        [winograd.Winograd], f"y = Conv<{attributes}>(x, w, b)", (96, *size), **weights
    )
    assert ("Conv" not in op_types(after)) == fires


@pytest.mark.parametrize(("exponent", "shape"), [(A, (5, 4)), (A[:1], (1,))])
def test_channels_last_exponents_span_a_row(exponent, shape):
    body = f"c = Conv(x, w) y = {POLU}(c, a)"
    after = rewritten(None, body, (4, 3, 5), w=normal(4, 4, 1, 1), a=exponent)
    assert next(node for node in after.graph if node.op_type == "Mul").inputs[1].shape == shape


def test_a_residual_chain_stays_channels_last():
    body = f"""
        p = {POLU}(x, a) c = Conv(p, w) q = {POLU}(c, a) d = Conv(q, v)
        s = Add(d, q) r = {POLU}(s, a) y = Conv(r, w)
    """
    after = rewritten(
        None, body, (4, 4, 4), a=A, w=normal(4, 4, 1, 1), v=normal(4, 4, 1, 1, seed=1)
    )
    types = op_types(after)
    assert types.count("Transpose") == 2
    assert types[0] == types[-1] == "Transpose"
    assert not after.functions


def test_gelu_takes_the_order_that_onnxruntime_fuses(tmp_path):
    body = "d = Div(x, root) e = Erf(d) s = Add(e, one) h = Mul(half, s) y = Mul(x, h)"
    model, x = parse(body, (5,), root=2**0.5, one=1.0, half=0.5), normal(3, 5)
    np.testing.assert_allclose(run(fast := make_fast(model), x), run(model, x), atol=1e-6)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(serialize(fast), options)
    assert op_types(ir.load(tmp_path / "fused.onnx")) == ["Gelu"]


@pytest.mark.parametrize(("shown", "left"), [([True, True], set()), ([True, False], {"Where"})])
def test_a_mask_that_hides_nothing_goes_with_its_guard(shown, left):
    body = (
        "s = MatMul(x, x) n = Shape(s) m = Expand(shown, n) a = Where(m, zero, low) t = Add(s, a) "
        "p = Softmax(t) lost = IsNaN(p) y = Where(lost, zero, p)"
    )
    model, x = parse(body, (2, 2), shown=shown, zero=0.0, low=-np.inf), normal(3, 2, 2)
    fast = make_fast(model)
    assert {"Where"} & set(op_types(fast)) == left
    np.testing.assert_allclose(run(fast, x), run(model, x), atol=1e-6)
