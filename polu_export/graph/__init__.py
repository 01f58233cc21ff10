"""From any ONNX graph to `model.onnx`: one `polu::PoLU` node per activation, and named layers."""
