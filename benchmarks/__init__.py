"""Measurements behind the docs. Run each as `python -m benchmarks.NAME` from the checkout."""

import os

# onnxruntime, and OpenVINO with NNCF, report to their makers unless they find these at their start.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("CI", "true")
