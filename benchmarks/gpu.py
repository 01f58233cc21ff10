"""`check` and `bench` on the CUDA provider of onnxruntime-gpu, beside a plain export."""

from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from torch import nn

import polu_export
from benchmarks.networks import by_hand, plain_export, replace_polus, resnet18
from polu_cli.process import quiet
from polu_export.data.synthetic import synthetic_inputs
from polu_export.package.read import open_package
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.engine import open_engine
from polu_export.runtime.timing import interleave
from polu_export.util.markdown import table

SAMPLE = Path(__file__).parents[1] / "samples" / "model.pt"
NETWORKS = {
    "sample": (lambda: polu_export.load(SAMPLE), 32),
    "resnet18-polu": (resnet18, 224),
    "resnet18-relu": (lambda: replace_polus(resnet18(), lambda _: nn.ReLU()), 224),
}
BATCHES = (1, 64)


def prepare(folder: Path, name: str) -> None:
    """This part needs no GPU, and is not repeated."""
    build, size = NETWORKS[name]
    if not (folder / "plain.onnx").exists():
        polu_export.export(build(), torch.zeros(1, 3, size, size), folder, fp16=True)
        by_others = replace_polus(build(), by_hand)
        plain = plain_export(by_others, synthetic_inputs((3, size, size)))
        (folder / "plain.onnx").write_bytes(plain)


def measure(folder: Path, provider: str, seconds: float) -> list[list[str]]:
    package, runners, verdicts = open_package(folder), {}, {}
    for artifact in package.manifest.artifacts:
        try:
            report = polu_export.check(folder, files=artifact.key, provider=provider)
            verdicts[artifact.name] = "; ".join(report.problems) or "pass"
            runners[artifact.name] = open_engine(artifact, package.read(artifact.name), 1, provider)
        except polu_export.PoluError as error:
            verdicts[artifact.name] = str(error)
    runners["torch.onnx.export"] = Session((folder / "plain.onnx").read_bytes(), 1, provider)
    inputs, cells = synthetic_inputs(package.manifest.contract.shape), {}
    for batch in BATCHES:
        x = np.resize(inputs, (batch, *inputs.shape[1:]))
        times = interleave({name: partial(run, x) for name, run in runners.items()}, seconds)
        for name, each in times.items():
            cells.setdefault(name, []).append(f"{1000 * np.median(each):.3f}")
    return [
        [folder.name, name, verdicts.get(name, ""), *cells.get(name, [""] * len(BATCHES))]
        for name in verdicts | runners
    ]


@click.command(help=__doc__)
@click.option("-o", "--output", type=Path, default="runs/gpu", help="Where the packages are kept.")
@click.option("--provider", default="cuda", show_default=True)
@click.option("--seconds", default=0.5, help="Time for each figure.")
def main(output: Path, provider: str, seconds: float) -> None:
    rows = []
    with quiet():
        for name in NETWORKS:
            prepare(output / name, name)
            rows += measure(output / name, provider, seconds)
    print(table(["network", "file", "check", *(f"ms, batch {n}" for n in BATCHES)], rows))


if __name__ == "__main__":
    main()
