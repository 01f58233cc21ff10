"""What the planner fuses, what it copies, and where it puts each tensor."""

from collections import Counter

import numpy as np
import pytest

from polu_export.compiler.native.program import make_program
from polu_export.compiler.native.specs import Core
from polu_export.compiler.native.views import strides_of
from tests.compiler.native.test_graphs import RandomGraph
from tests.helpers import native_builder, normal, parse


def program_of(model, calibration=None):
    builder = native_builder(model, calibration)
    return make_program(builder.read()[0])


def cores(body, **weights):
    weights = {"w": normal(32, 32, 1, 1), "m": normal(32, 32)} | weights
    steps = program_of(parse(body, (32, 6, 6), **weights)).steps
    # One copy brings the input in, and one takes the output out.
    return dict(Counter(type(step.kernel.core).__name__ for step in steps) - Counter(Map=2))


def test_a_residual_block_takes_one_kernel_for_each_product():
    body = "a = Conv(x, w) b = HardSwish(a) c = Conv(b, w) d = Add(c, b) y = Relu(d)"
    assert cores(body) == {"Product": 2}


def test_a_value_with_two_readers_is_computed_once():
    body = "a = Conv(x, w) b = Tanh(a) c = Conv(a, w) d = Conv(b, w) y = Add(c, d)"
    assert cores(body) == {"Product": 3, "Map": 1}


def test_transposes_and_reshapes_cost_no_copy():
    body = """a = Conv(x, w) b = Transpose<perm=[0,3,2,1]>(a) c = Reshape(b, tokens)
        d = MatMul(c, m) e = Relu(d) f = Reshape(e, pixels) g = Transpose<perm=[0,3,2,1]>(f)
        h = Add(g, a) y = Conv(h, w)"""
    shapes = {"tokens": np.array([1, 36, 32]), "pixels": np.array([1, 6, 6, 32])}
    assert cores(body, **shapes) == {"Product": 3}


def test_a_window_copies_an_input_that_is_in_another_order():
    body = "a = Conv(x, w) b = Transpose<perm=[0,1,3,2]>(a) y = MaxPool<kernel_shape=[2,3]>(b)"
    assert cores(body) == {"Product": 1, "Gather": 1, "Depthwise": 1}


def test_a_gate_on_each_channel_goes_into_the_weights():
    body = "a = Conv(x, w) p = GlobalAveragePool(a) g = Sigmoid(p) b = Mul(g, a) y = Conv(b, w)"
    steps = program_of(parse(body, (32, 6, 6), w=normal(32, 32, 1, 1))).steps
    assert [s.kernel.output.shape for s in steps].count((32, 6, 6)) == 4  # in, twice on, and out


def test_a_shortcut_reads_the_codes_of_the_product_beside_it():
    body = "a = Conv(x, w) b = Relu(a) c = Conv(b, w) d = Add(c, b) e = Conv(d, w) y = Relu(e)"
    model = parse(body, (64, 6, 6), w=normal(64, 64, 1, 1))
    steps = program_of(model, [normal(2, 64, 6, 6)]).steps
    assert [step.kernel.output.dtype for step in steps[:3]] == ["uint8"] * 3


def test_a_large_tensor_passes_in_bands():
    body = """a = Conv(x, up) b = Conv<group=96, pads=[1,1,1,1]>(a, each) c = Conv(b, down)
        y = GlobalMaxPool(c)"""
    kernels = {"up": normal(96, 3, 1, 1), "each": normal(96, 1, 3, 3), "down": normal(8, 96, 1, 1)}
    assert program_of(parse(body, (3, 112, 112), **kernels)).workspace.size < 96 * 112 * 112 * 4 / 4


def test_computed_weights_are_whole_before_they_are_read():
    body = "a = Conv(x, up) p = GlobalAveragePool(a) b = Mul(p, a) c = Conv(b, w) y = Relu(c)"
    model = parse(body, (3, 24, 24), up=normal(368, 3, 1, 1), w=normal(368, 368, 1, 1))
    shapes = [step.kernel.output.shape for step in program_of(model).steps]
    assert (16, 23, 368) in shapes


def touched(placed, border):
    """The workspace's bytes in a tensor and in this much of its border."""
    (channels, *sides), (_, *strides) = placed.layout.shape, placed.layout.strides
    rows, columns = (np.arange(-border[0][i], sides[i] + border[1][i]) * strides[i] for i in (0, 1))
    item = np.dtype(placed.layout.dtype).itemsize
    starts = placed.offset + item * (rows[:, None] + columns)
    return (starts[..., None] + np.arange(channels * item)).ravel()


@pytest.mark.parametrize("seed", range(40))
def test_no_step_reads_what_another_has_overwritten(seed):
    graph = RandomGraph(seed)
    program = program_of(graph.model(), [normal(2, *graph.input)] if seed % 4 == 0 else None)
    tensors, none = program.workspace.tensors, ((0, 0), (0, 0))
    writer = np.full(program.workspace.size, -1)
    for offset, size, byte in program.workspace.fills:
        writer[offset : offset + size] = -2 - byte
    index_of = {step.group.result: index for index, step in enumerate(program.steps)}
    for index, step in enumerate(program.steps):
        if step.group.result in tensors:  # First, since a kernel may write before it has read all.
            writer[touched(tensors[step.group.result], none)] = index
        for node in step.group.members:
            for x in set(node.inputs) & tensors.keys() - set(step.group.members):
                inner = touched(tensors[x], none)
                assert (writer[inner] == index_of[x]).all()
                if node.core and x is node.inputs[0]:
                    border = np.setdiff1d(touched(tensors[x], node.core.reach(x.shape)), inner)
                    assert (writer[border] == -2 - x.zero).all()


def test_a_core_must_state_its_reach():
    with pytest.raises(TypeError, match="reach"):
        type("Unknown", (Core,), {"define": lambda *_: None})()


def test_the_strides_of_a_view():
    places = np.arange(120).reshape(4, 5, 6)
    assert strides_of(places) == [(120, 1)]
    assert strides_of(places.transpose(2, 0, 1)[::-2]) == [(3, -2), (20, 6)]
    assert strides_of(np.roll(places, 1, 1)) == []
