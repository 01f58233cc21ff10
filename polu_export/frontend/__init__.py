"""From anything that users bring to `model.onnx` and its contract."""
