"""Where each ONNX file of a package really runs. Needs the `peers` extra, pip, node and npm."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np

from polu_export.package.read import open_package
from polu_export.parity.golden import MAIN, load_record
from polu_export.parity.logits import compare_logits
from polu_export.util.markdown import table

OLDEST = ("onnxruntime==1.17.3", "numpy<2")
COUNT = 8  # The reference evaluator is slow.

# Each defines `version` and `run` for the file at `path`.
ONNXRUNTIME = """
import onnxruntime as ort
version, session = ort.__version__, ort.InferenceSession(path)
run = lambda x: session.run(None, {"input": x})[0]
"""
ADAPTERS = {
    "ONNX reference evaluator": """
import onnx.reference
version, session = onnx.__version__, onnx.reference.ReferenceEvaluator(path)
run = lambda x: session.run(None, {"input": x})[0]
""",
    "OpenVINO": """
import openvino as ov
version = ov.__version__.split("-")[0]
model = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
run = lambda x: model(x)[0]
""",
    "OpenCV": """
import cv2
version, net = cv2.__version__, cv2.dnn.readNetFromONNX(path)
run = lambda x: (net.setInput(x), net.forward())[1]
""",
}
PYTHON = """
import sys, numpy as np
path, shape = sys.argv[1], [int(size) for size in sys.argv[2].split(",")]
{adapter}
run(np.fromfile("input.bin", np.float32).reshape(shape)).astype(np.float32).tofile("logits.bin")
print(version)
"""
NODE = """
const fs = require("fs"), ort = require("onnxruntime-web");
const [path, shape] = process.argv.slice(1);
const values = new Float32Array(Uint8Array.from(fs.readFileSync("input.bin")).buffer);
const input = new ort.Tensor("float32", values, shape.split(",").map(Number));
ort.InferenceSession.create(fs.readFileSync(path)).then((s) => s.run({ input })).then((out) => {
  fs.writeFileSync("logits.bin", out.logits.data);
  console.log(ort.env.versions.web);
  process.exit(0);
});
"""


@click.command(help=__doc__)
@click.argument("folder", type=Path)
def main(folder: Path) -> None:
    package = open_package(folder.resolve())
    names = [name for name in package.manifest.models if name.endswith(".onnx")]
    with tempfile.TemporaryDirectory() as scratch:
        old = str(Path(scratch, "old"))
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", old, *OLDEST], check=True
        )
        subprocess.run(
            ["npm", "install", "--silent", "--prefix", scratch, "onnxruntime-web"], check=True
        )
        runtimes = [
            ("onnxruntime", f"sys.path.insert(0, {old!r})", ONNXRUNTIME),
            ("onnxruntime", "", ONNXRUNTIME),
            *((name, "", adapter) for name, adapter in ADAPTERS.items()),
        ]
        commands = [
            (
                name,
                [
                    sys.executable,
                    "-c",
                    f"import sys; {setup}" + PYTHON.replace("{adapter}", adapter),
                ],
            )
            for name, setup, adapter in runtimes
        ] + [("onnxruntime-web", ["node", "-e", NODE])]
        rows = []
        for runtime, command in commands:
            cells, version = [], ""
            for name in names:
                golden = load_record(package).goldens[package.artifact(name).key][MAIN]
                inputs, expected = golden.inputs[:COUNT], golden.logits[:COUNT]
                inputs.tofile(Path(scratch, "input.bin"))
                done = subprocess.run(
                    [*command, str(package.folder / name), ",".join(map(str, inputs.shape))],
                    cwd=scratch,
                    env=os.environ | {"CI": "true"},  # OpenVINO then sends no usage report.
                    capture_output=True,
                    text=True,
                )
                if done.returncode:
                    print(runtime, name, done.stderr[-400:], file=sys.stderr)
                    cells.append("does not run")
                    continue
                version = done.stdout.split()[-1]
                actual = np.fromfile(Path(scratch, "logits.bin"), np.float32).reshape(
                    -1, expected.shape[1]
                )
                result = compare_logits(
                    "golden", actual, expected, golden.limits, package.manifest.contract
                )
                cells.append(f"{'**wrong**' if result.problem else 'passes'} ({result.median:.0e})")
            rows.append([f"{runtime} {version}", *cells])
    print(table(["runtime", *names], rows))


if __name__ == "__main__":
    main()
