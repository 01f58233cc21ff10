"""From `model.onnx` to a shared library or a WebAssembly module.

`reading` turns each ONNX operator into `nodes`, by the table in `operators`. `fusion` groups the
nodes, `bands` divides large ones by rows, and `program` gives each step its memory and its kernel.
A kernel is one of the `cores` with an element-wise tail. `kernels` compiles it with Halide, and
`linking` joins them all.
"""

from importlib.util import find_spec

from polu_export.errors import PoluError

if missing := [name for name in ("halide", "ziglang") if find_spec(name) is None]:
    raise PoluError(f"--native and --wasm need {missing[0]}: install polu-export[native]")
