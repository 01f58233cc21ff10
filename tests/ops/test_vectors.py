"""Every form of the operator is held to the published test vectors."""

import json

import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from polu_export import PoLU
from polu_export.compiler.fast import make_fast
from polu_export.compiler.fp16 import halve
from polu_export.runtime.backends.native import Library
from polu_ops import VARIANTS, reference
from tests.helpers import ROOT, native_library, op_types, parse, run

VECTORS = json.loads((ROOT / "docs" / "operator-vectors.json").read_text())


def graph(x, exponent, variant):
    body = f"y = polu.PoLU<mirrored={VARIANTS.index(variant)}>(x, a)"
    return parse(body, x.shape[1:], a=np.array([exponent]))


def in_torch(grad):
    def compute(x, exponent, variant):
        with torch.set_grad_enabled(grad):
            return PoLU(1, exponent, variant=variant)(torch.tensor(x)).detach().numpy()

    return compute


FORMS = {
    "reference": reference.polu,
    "torch inference": in_torch(False),
    "torch training": in_torch(True),
    "function": lambda x, *rest: run(graph(x, *rest), x),
    "function on the ONNX evaluator": lambda x, *rest: ReferenceEvaluator(
        ir.to_proto(graph(x, *rest))
    ).run(None, {"x": x})[0],
    "native": lambda x, *rest: Library(native_library(graph(x, *rest)), 1)(x),
    "fp16": lambda x, *rest: run(halve(graph(x, *rest), [x]), x),
    "lowering": lambda x, *rest: run(make_fast(graph(x, *rest)), x),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("exponent", sorted({row["exponent"] for row in VECTORS}))
def test_vectors(form, variant, exponent):
    rows = [row for row in VECTORS if row["exponent"] == exponent]
    x = np.array([[float(row["x"]) for row in rows] * 3], np.float32)  # Fills vectors and a tail.
    expected = np.array([[float(row[variant]) for row in rows] * 3])
    with np.errstate(all="ignore"):
        actual = FORMS[form](x, exponent, variant)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-34)


@pytest.mark.parametrize(("exponent", "logs"), [(0.25, 0), (0.5, 0), (1.0, 0), (2.0, 0), (0.3, 1)])
def test_special_exponents_need_no_logarithm(exponent, logs):
    assert op_types(make_fast(graph(np.zeros((1, 4)), exponent, "signed"))).count("Log") == logs
