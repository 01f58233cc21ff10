"""Small graphs and data sets that the tests make."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
from PIL import Image

from polu_export.compiler.job import Job
from polu_export.compiler.native.build import open_builder
from polu_export.compiler.options import CompileOptions
from polu_export.data.open import DataSource
from polu_export.data.transform import Transform
from polu_export.frontend.passes import canonicalize
from polu_export.graph.tools import serialize
from polu_export.package.artifacts import find
from polu_export.package.contract import Contract
from polu_export.runtime.backends.onnx import Session
from polu_export.training.choices import choose_settings
from polu_export.training.options import Request
from polu_ops import function

ROOT = Path(__file__).parent.parent
CLASSES = ("blue", "green", "red")
UNIT = {"mean": 0, "std": 1}  # for a network that takes pixels in 0 to 1


def parse(body, shape, **weights):
    """A graph from `x` to `y`, in ONNX's text syntax."""
    dims = ",".join(map(str, shape))
    header = '<ir_version: 8, opset_import: ["" : 18, "polu" : 1]>'
    proto = onnx.parser.parse_model(f"{header} g (float[N,{dims}] x) => (y) {{ {body} }}")
    for name, values in weights.items():
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype == np.float64 else values
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    model = ir.from_proto(proto)
    function.attach(model)
    return ir.passes.common.ShapeInferencePass()(model).model


def canonical(body, shape, **weights):
    model = ir.passes.common.InlinePass()(parse(body, shape, **weights)).model
    return canonicalize(model)


def run(model, x, level="all"):
    return Session(serialize(model), level=level)(np.asarray(x, np.float32))


def native_builder(model, calibration=None, key="native", target=None):
    """In integers, if there are batches to calibrate on."""
    model.graph.inputs[0].name = "input"
    shape = tuple(model.graph.inputs[0].shape[1:])
    output = run(model, np.ones((1, *shape))).shape[1:]
    contract = Contract(shape=shape, unit_range=False, output_shape=output, task="features")
    builder = open_builder(Job(model, contract, CompileOptions(target=target)), find(key))
    if calibration:
        builder.calibrate(calibration)
    return builder


def native_library(model, calibration=None, key="native"):
    return native_builder(model, calibration, key).library()


def needs(program):
    if not shutil.which(program) and not os.environ.get("POLU_EXPORT_ALL_TESTS"):
        pytest.skip(f"{program} is not installed")
    return program


def op_types(model):
    return [node.op_type for node in model.graph]


def turned_jpeg(path, orientation, size=(45, 70)):
    """A photo with a slope of colour, so that any wrong turn changes its answer."""
    rows, columns = np.indices(size) / np.reshape(size, (2, 1, 1))
    pixels = np.dstack([rows, columns, rows * columns]) * 200
    pixels += np.random.default_rng(0).integers(0, 55, pixels.shape)
    exif = Image.Exif()
    exif[0x112], exif.endian = orientation, "<>"[orientation % 2]
    Image.fromarray(pixels.astype(np.uint8)).save(path, exif=exif)
    return path


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pixels_of(dataset, size):
    return np.concatenate(list(dataset.batches(Transform.of(size))))


def picture(label, random, size=16):
    """Noise with a tint that gives its class away."""
    pixels = random.integers(0, 150, (size, size, 3))
    pixels[..., 2 - label] += random.integers(20, 100)
    return Image.fromarray(pixels.astype(np.uint8))


def write_folder(root, per_class, seed=0, size=16):
    random = np.random.default_rng(seed)
    for label, name in enumerate(CLASSES):
        (root / name).mkdir(parents=True)
        for i in range(per_class):
            picture(label, random, size).save(root / name / f"{i}.png")
    return root


def settings_for(data, **options):
    source = data if isinstance(data, DataSource) else DataSource(data)
    return choose_settings(source, Request.of(**options))[0]
