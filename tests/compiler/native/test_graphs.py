"""Native code computes what onnxruntime does, for any graph that it accepts."""

import platform

import numpy as np
import pytest
import torch
from torch import nn

import polu_export
from benchmarks.networks import mobilenet_v2, random_nin, randomize, resnet18
from polu_export import PoLU, PoluError
from polu_export.compiler.job import Job
from polu_export.compiler.native import bands
from polu_export.compiler.native.build import build_float
from polu_export.compiler.native.operators.weights import merge_groups, round_to_shorts
from polu_export.compiler.native.precisions import SHORTS
from polu_export.package.artifacts import find
from polu_export.package.contract import Contract
from polu_export.runtime.backends.native import Library
from tests.helpers import canonical, native_library, normal, parse, run

VARIANTS = ("avx2", "widest") if platform.machine() == "x86_64" else ("widest",)
ACTIVATIONS = [
    "Relu({x})", "LeakyRelu<alpha=0.1>({x})", "Elu({x})", "Selu({x})", "Celu<alpha=0.7>({x})",
    "Sigmoid({x})", "Tanh({x})", "HardSwish({x})", "HardSigmoid({x})", "Softplus({x})", "Mish({x})",
    "Erf({x})", "Clip({x}, low, high)", "PRelu({x}, {a})", "polu.PoLU<mirrored=0>({x}, {a})",
    "polu.PoLU<mirrored=1>({x}, {a})", "Softmax<axis=1>({x})", "LogSoftmax<axis=3>({x})",
]  # fmt: skip


class RandomGraph:
    """Layers of odd sizes, one after another, with branches back to earlier ones."""

    def __init__(self, seed):
        self.random, self.lines = np.random.default_rng(seed), []
        self.weights = {"low": np.float32(-0.5), "high": np.float32(1)}
        self.input = self.shape = (self.pick(1, 3, 5, 20), *self.random.integers(5, 21, 2).tolist())
        self.x, self.earlier = "x", {self.shape: "x"}
        for _ in range(3):
            self.convolve()
            self.activate()
            self.pick(self.pool, self.join, self.excite, self.shuffle)()
        self.pick(self.classify, lambda: None)()
        self.lines.append(f"y = Identity({self.x})")

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def constant(self, values):
        self.weights[name := f"w{len(self.weights)}"] = values
        return name

    def emit(self, call, shape=None):
        self.x, self.shape = f"v{len(self.lines)}", shape or self.shape
        self.lines.append(f"{self.x} = {call}")
        self.earlier.setdefault(self.shape, self.x)

    def window(self, plain=False):
        while True:
            taps = np.array([self.pick(3, 5)] * 2 if plain else self.random.integers(1, 4, 2))
            strides, dilations = self.random.integers(1, 2 if plain else 3, (2, 2))
            pads = self.random.integers(0, taps, (2, 2))
            room = self.shape[1:] + pads.sum(0) - (taps - 1) * dilations - 1
            if room.min() >= 0:
                named = {"kernel_shape": taps, "strides": strides, "dilations": dilations}
                text = ", ".join(f"{name}={value.tolist()}" for name, value in named.items())
                return taps, f"{text}, pads={pads.ravel().tolist()}", (room // strides + 1).tolist()

    def convolve(self):
        channels = self.shape[0]
        groups = self.pick(1, 1, *(n for n in (2, 3, channels) if channels % n == 0))
        outputs = groups * self.pick(*([1, 1, 2] if groups == channels > 1 else [2, 7, 16, 33]))
        taps, attributes, size = self.window(plain=self.pick(True, False))
        kernel = self.random.standard_normal((outputs, channels // groups, *taps))
        given = [kernel / np.sqrt(kernel[0].size), self.random.normal(0, 0.2, outputs)]
        names = ", ".join([self.x, *map(self.constant, given)])
        self.emit(f"Conv<group={groups}, {attributes}>({names})", (outputs, *size))

    def activate(self):
        exponents = self.constant(self.random.uniform(0.6, 1.2, (self.shape[0], 1, 1)))
        self.emit(self.pick(*ACTIVATIONS).format(x=self.x, a=exponents))

    def pool(self):
        _, attributes, size = self.window()
        kind = self.pick("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ")
        if "dilations=[1, 1]" in attributes:
            attributes = attributes.replace(" dilations=[1, 1],", "")
        elif min(self.shape[1:]) > 4:  # Every window then meets the image.
            kind = "MaxPool<"
        else:
            return
        self.emit(f"{kind}{attributes}>({self.x})", (self.shape[0], *size))

    def join(self):
        own = self.x
        self.activate()
        axis = self.pick(0, 0, 1, 2)
        shape = tuple(size * (3 if i == axis else 1) for i, size in enumerate(self.shape))
        self.emit(f"{self.pick('Add', 'Sub', 'Max')}({self.x}, {self.earlier[self.shape]})")
        self.emit(f"Concat<axis={axis + 1}>({own}, {self.x}, {own})", shape)

    def excite(self):
        own, shape = self.x, self.shape
        self.emit(f"GlobalAveragePool({own})", (shape[0], 1, 1))
        self.emit(f"Sigmoid({self.x})")
        self.emit(f"Mul({own}, {self.x})", shape)

    def shuffle(self):
        channels, height, width = self.shape
        order = self.constant(self.random.permutation(channels))
        self.emit(f"Gather<axis=1>({self.x}, {order})")
        self.emit(f"Transpose<perm=[0, 1, 3, 2]>({self.x})", (channels, width, height))
        pads = self.constant(np.array([0, 2, 1, 0, 0, 1, 0, 2]))
        self.emit(f"Pad({self.x}, {pads}, high)", (channels + 3, width + 1, height + 2))

    def classify(self):
        size = int(np.prod(self.shape))
        self.emit(f"Flatten({self.x})", (size,))
        self.emit(f"MatMul({self.x}, {self.constant(normal(size, 11) / size**0.5)})", (11,))

    def model(self):
        return parse(" ".join(self.lines), self.input, **self.weights)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture
def small_bands(monkeypatch):
    """Every tensor is then too large for the cache."""
    for name, value in {"CACHE": 64, "_ROOM": 64, "_kept": lambda _: 0}.items():
        monkeypatch.setattr(bands, name, value)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed, monkeypatch, request):
    if seed % 4 == 1:
        request.getfixturevalue("small_bands")
    graph = RandomGraph(seed)
    model, x = graph.model(), normal(5, *graph.input, seed=seed)
    key = "native-int" if seed % 3 == 2 else "native-int16" if seed % 6 == 3 else "native"
    limit = {"native": 2e-5, "native-int16": 2e-3, "native-int": 0.06}[key]
    expected, content = (
        run(model, x, "none"),
        native_library(model, [x] * (key == "native-int"), key),
    )
    for variant in VARIANTS:
        monkeypatch.setenv("POLU_NATIVE_CPU", variant)
        library = Library(bytes(bytearray(content)), 2)
        assert variant in ("widest", library.instructions)
        assert relative_error(library(x), expected) < limit
        assert (library(x[:1]) == library(x)[:1]).all()


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 10, 3, 2)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(n), PoLU(n, scale=3.0), nn.Conv2d(n, 7, 3, padding=1))
            for n in (10, 17, 24)
        )
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(31, 31, 1), nn.Sigmoid())
        self.head = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(31 * 6, 4))

    def forward(self, x):
        parts = [nn.functional.silu(self.stem(x))]
        for layer in self.layers:
            parts.append(layer(torch.cat(parts, 1)))
        x = nn.functional.gelu(torch.cat(parts, 1))
        return self.head(x * self.excite(x))


NETWORKS = {
    "zca, mirrored": lambda: random_nin(
        width=0.1, size=(15, 11), preprocessing="zca", variant="mirrored"
    ),
    "resnet": lambda: resnet18(6, 5),
    "mobilenet": lambda: nn.Sequential(*mobilenet_v2()[:6], nn.AdaptiveAvgPool2d(1)),
    "densenet and efficientnet": lambda: randomize(Dense()),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_ordinary_networks_pass_the_gate(name, tmp_path):
    manifest = polu_export.export(
        NETWORKS[name](), torch.zeros(1, 3, 15, 11), tmp_path / "p", native=True
    )
    ours, plain = (manifest.parity.file(file) for file in ("model.native.so", "model.onnx"))
    assert len(ours.layers) > len(plain.layers) / 2


def test_the_gate_sees_layers_that_pass_in_bands(small_bands, tmp_path):
    network = nn.Sequential(*resnet18(16, 5)[:5], nn.AdaptiveAvgPool2d(1))
    manifest = polu_export.export(network, torch.zeros(1, 3, 54, 54), tmp_path / "p", native=True)
    described = Library((tmp_path / "p" / "model.native.so").read_bytes(), 1).description
    assert {stage.core for stage in described.stages} >= {"Winograd", "Depthwise"}
    assert sum(len(at.bands) > 2 for at in described.traced.values()) > 4
    assert len(manifest.parity.file("model.native.so").layers) > 5


def test_an_unknown_operator_is_refused_by_name(tmp_path):
    network = nn.Sequential(nn.ConvTranspose2d(3, 4, 2), nn.AdaptiveAvgPool2d(1))
    with pytest.raises(PoluError, match="no form of ConvTranspose"):
        polu_export.export(network, torch.zeros(1, 3, 8, 8), tmp_path / "p", native=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("terms", [1, 27, 512, 4608, 100_000])
def test_no_input_overflows_a_sum_of_shorts(terms):
    weights, largest = np.vstack([np.ones(terms), normal(terms)]), SHORTS.largest_code(terms)
    rounded, step = round_to_shorts(weights, largest)
    assert np.abs(rounded.astype(np.int64)).sum(axis=1).max() * largest < 2**31
    assert relative_error(rounded * step[:, None], weights) < 0.01


def test_the_16_bit_library_neither_clips_nor_overflows():
    """Inputs of any size that all agree with the weights, through each kind of product."""
    body = """a = Conv<strides=[2,2]>(x, u) b = Conv<pads=[1,1,1,1]>(a, v) c = Conv(b, w)
        y = Conv<strides=[2,2]>(c, v)"""
    kernels = {"u": (64, 3, 5, 5), "v": (64, 64, 3, 3), "w": (64, 64, 1, 1)}
    model = parse(body, (3, 28, 28), **{n: np.ones(s) / np.prod(s[1:]) for n, s in kernels.items()})
    library = Library(native_library(model, key="native-int16"), 1)
    products = [s.dtype for s in library.description.stages if s.multiplications]
    assert products == ["int16"] * 4
    for size in (0, 1e-9, -1, 1e15):
        x = np.full((1, 3, 28, 28), size, np.float32)
        np.testing.assert_allclose(library(x), run(model, x), rtol=5e-3)


@pytest.mark.parametrize(("size", "passes"), [(1, 0), (1e-4, 1)])
def test_after_a_clip_16_bits_take_a_fixed_step_if_that_is_fine_enough(size, passes):
    body = "a = Mul(x, size) c = Clip(a, low, high) b = Conv(c, w) y = Neg(b)"
    model = parse(body, (64, 8, 8), size=float(size), low=0.0, high=6.0, w=normal(256, 64, 1, 1))
    library, x = Library(native_library(model, key="native-int16"), 1), normal(2, 64, 8, 8) * 9
    stages = library.description.stages
    assert [stage.dtype for stage in stages if stage.multiplications] == ["int16"]
    assert sum(stage.core == "Across" for stage in stages) == passes
    assert relative_error(library(x), run(model, x)) < 1e-3


def test_inputs_far_past_the_calibrated_range_saturate():
    model = parse("c = Conv(x, w) y = Relu(c)", (64, 12, 12), w=np.ones((32, 64, 3, 3)))
    library = Library(native_library(model, [np.ones((1, 64, 12, 12), np.float32)]), 1)
    assert library(np.full((1, 64, 12, 12), 1e30, np.float32)).min() >= 0.99 * 64 * 9


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_a_dilated_pool_has_onnxruntimes_size(mode):
    pool = f'y = MaxPool<auto_pad="{mode}", dilations=[2,2], kernel_shape=[2,3], strides=[1,2]>(x)'
    x = normal(1, 3, 8, 9)
    found = Library(native_library(canonical(pool, (3, 8, 9)).model), 1)(x)
    np.testing.assert_array_equal(found, run(parse(pool, (3, 8, 9)), x))


def test_a_library_is_never_built_for_other_sizes_than_the_contracts():
    contract = Contract(shape=(3, 2, 2), unit_range=False, output_shape=(3, 2, 1), task="features")
    job = Job(canonical("y = Relu(x)", (3, 2, 2)).model, contract)
    with pytest.raises(polu_export.PoluError, match=r"is \[3, 2, 2\], but the source's"):
        build_float(job, find("native"))


@pytest.mark.parametrize(("groups", "outputs", "inputs"), [(5, 8, 8), (3, 24, 5)])
def test_groups_that_do_not_fill_their_last_vector(groups, outputs, inputs):
    kernel, x = normal(groups * outputs, inputs, 3, 3), normal(1, groups * inputs, 6, 6)
    model = parse(f"y = Conv<group={groups}>(x, w)", x.shape[1:], w=kernel)
    assert merge_groups(kernel, groups)[1] == (2 * outputs, 2 * inputs)
    assert relative_error(Library(native_library(model), 1)(x), run(model, x)) < 1e-6


def test_shuffles_of_pixels_and_lists_of_places():
    body = """a = DepthToSpace<blocksize=2>(x) b = SpaceToDepth<blocksize=3>(a)
        c = DepthToSpace<blocksize=3, mode="CRD">(b) d = Transpose<perm=[2,3,0,1]>(c)
        e = GatherND(d, places) y = Transpose<perm=[2,3,0,1]>(e)"""
    places, x = np.random.default_rng(0).integers(-6, 6, (5, 4, 2)), normal(1, 8, 3, 6)
    model = parse(body, x.shape[1:], places=places)
    np.testing.assert_array_equal(Library(native_library(model), 1)(x), run(model, x))


def test_a_convolution_of_one_axis_in_integers():
    model, x = parse("c = Conv(x, w) y = Relu(c)", (8, 20), w=normal(16, 8, 3)), normal(4, 8, 20)
    found = Library(native_library(model, [x]), 1)(x)
    np.testing.assert_allclose(found, run(model, x), atol=0.4)
