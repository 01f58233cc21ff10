"""From `model.onnx` to `model.int8.onnx`."""
