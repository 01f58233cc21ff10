"""Our WebAssembly beside onnxruntime-web, on one thread of Node. Needs node and npm."""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import click
import torch

from benchmarks.inference import NETWORKS, Field
from benchmarks.rivals import kept
from polu_cli.process import quiet
from polu_export.compiler.native.linking import source
from polu_export.util.markdown import table

OURS = ("model.wasm", "model.int.wasm")
RACE = """
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";
import { load } from "./model.mjs";
const { folder, files, shape, rounds } = JSON.parse(process.argv[1]);
const read = (name) => new Uint8Array(readFileSync(`${folder}/${name}`));
const floats = (name) => new Float32Array(read(name).buffer);
const x = floats("input.bin"), expected = floats("output.bin"), runs = {}, found = {};
ort.env.wasm.numThreads = 1;
for (const name of files) {
  const bytes = read(name);
  const model = await (name.endsWith(".wasm") ? load(bytes) : ort.InferenceSession.create(bytes));
  const input = new ort.Tensor("float32", x, shape);
  const theirs = async () => (await model.run({ input })).logits.data;
  runs[name] = model.contract ? () => model.run(x) : theirs;
  found[name] = { times: [] };
}
for (let round = 0; round < 2 * rounds; round++) for (const name of files) {
  const start = performance.now(), y = await runs[name]();
  if (round >= rounds) found[name].times.push(performance.now() - start); // once it is compiled
  found[name].error = Math.max(...expected.map((value, i) => Math.abs(value - y[i])));
}
for (const each of Object.values(found)) each.ms = each.times.sort((a, b) => a - b)[rounds >> 1];
console.log(JSON.stringify(found));
process.exit(0);
"""


def race(name: str, scratch: Path, rounds: int) -> list[list[str]]:
    (folder := scratch / name).mkdir(exist_ok=True)
    field = Field.named(name, folder)
    files = {file: partial(field.build, file) for file in OURS}
    files |= {"plain.onnx": lambda: field.rivals.plain, "static.onnx": lambda: field.rivals.static}
    for file, build in files.items():
        kept(folder / file, build)
    x = field.inputs[:1]
    x.tofile(folder / "input.bin")
    field.network(torch.tensor(x)).detach().numpy().tofile(folder / "output.bin")
    task = json.dumps({"folder": name, "files": [*files], "shape": x.shape, "rounds": rounds})
    command = ["node", "--input-type=module", "-e", RACE, task]
    found = json.loads(subprocess.check_output(command, cwd=scratch))
    plain = found["plain.onnx"]["ms"]
    return [
        [name, file, f"{row['ms']:.2f}", f"{plain / row['ms']:.2f}x", f"{row['error']:.0e}"]
        for file, row in found.items()
    ]


@click.command(help=__doc__)
@click.argument("networks", nargs=-1, type=click.Choice(list(NETWORKS)))
@click.option("--rounds", default=25, show_default=True)
@click.option("--keep", type=Path, help="A folder in which built files are kept for the next run.")
def main(networks: tuple[str, ...], rounds: int, keep: Path | None) -> None:
    with quiet(), tempfile.TemporaryDirectory() as temporary:
        (scratch := Path(keep or temporary)).mkdir(parents=True, exist_ok=True)
        if not (scratch / "node_modules").exists():
            install = ["npm", "install", "--silent", "--prefix", scratch, "onnxruntime-web"]
            subprocess.run(install, check=True)
        (scratch / "model.mjs").write_text(source("model.mjs", "web"))
        names = networks or ("sample", "mobilenetv2_100", "resnet18", "vit_tiny_patch16_224")
        rows = [row for name in names for row in race(name, scratch, rounds)]
    print(table(["network", "file", "ms", "beside plain.onnx", "largest error"], rows))


if __name__ == "__main__":
    main()
