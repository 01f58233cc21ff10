"""From `model.onnx` to a shared library.

`reading` turns the ONNX graph into a few kinds of `nodes`, and `convolutions` chooses how each
product is computed. `fusion` groups the nodes into steps, and `program` gives each step its memory
and its kernel. `kernels` generates code for each with Halide, and `linking` makes the library.
"""
