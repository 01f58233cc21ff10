"""From `model.onnx` to faster and smaller files."""
