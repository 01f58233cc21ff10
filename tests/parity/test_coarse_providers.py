"""Providers without true float32. This machine has none, so the CPU plays one."""

import numpy as np
import onnxruntime as ort
import pytest

from polu_export.runtime.backends import CPU

PROVIDERS = {"tensorrt": "TensorrtExecutionProvider", "cuda": "CUDAExecutionProvider"}


@pytest.fixture
def erring(monkeypatch):
    """Makes every provider but the CPU's change its outputs by a function."""
    real = ort.InferenceSession

    def install(change):
        class Session(real):
            def __init__(self, source, options, providers, **more):
                super().__init__(source, options, [CPU], **more)
                self.errs = providers[0][0] != CPU

            def run(self, *arguments):
                return [change(y) if self.errs else y for y in super().run(*arguments)]

        monkeypatch.setattr(ort, "InferenceSession", Session)
        monkeypatch.setattr(ort, "get_available_providers", lambda: [*PROVIDERS.values(), CPU])
        monkeypatch.setattr(ort, "preload_dlls", lambda: None)
        placed = "polu_export.runtime.backends.onnx.Session._require_placement"
        monkeypatch.setattr(placed, lambda *_: None)

    return install


def test_rounding_fails_only_where_float32_is_promised(package, data, cli, erring):
    erring(lambda y: y.astype(np.float16).astype(y.dtype))
    flags = package, "--file", "fast", "--data", data, "--provider"
    assert cli("check", *flags, "cuda").code == 1
    result = cli("check", *flags, "tensorrt")
    assert result.code == 0
    assert "has no true float32" in result.out


def test_a_wrong_answer_still_fails(package, cli, erring):
    erring(lambda y: y[:, ::-1])
    assert cli("check", package, "--file", "fast", "--provider", "tensorrt").code == 1
