"""Time and peak memory of every entry point, on a small input and on ten times the work."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image

import polu_export
from benchmarks.networks import random_nin
from polu_export.data.synthetic import synthetic_inputs
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.timing import interleave
from polu_export.util.markdown import table

# The large network has ten times the multiplications, and ten times the classes.
NETWORKS = {"small": (0.25, 32, 10), "large": (0.53, 48, 100)}
IMAGES = {"small": 500, "large": 5000}
LOAD = "import polu_export as p, numpy as np; "
# {net} grows the network and {images} the number of pictures.
JOBS = {
    "`--help`": "--help",
    "export": "{net}.pt -o out",
    "export, all float formats": "{net}.pt --onnx --torchscript --pt2 -o out",
    "`--int8`, larger network": "{net}.pt --int8 --data small --max-drop 100 -o {net}.package",
    "`--int8`, more images": "small.pt --int8 --data {images} --max-drop 100 -o out",
    "check": "check {net}.package",
    "check `--against --html`": "check {net}.package --against {net}.pt --html page.html",
    "inspect a package": "inspect {net}.package",
    "inspect a checkpoint": "inspect {net}.pt",
    "predict, one picture": "predict {net}.package small/class0/0.png",
    "predict, a folder": "predict small.package {images}",
    "eval": "eval small.package --data {images}",
    "bench": "bench {net}.package --seconds 0.5",
    "train": "train --data {images} --width 0.1 --epochs 1 -o run.{images}",
    "compare": "compare --cifar10 {images}.split --experiment variant --seeds 1 --recipe short "
    "--width 0.1 --epochs 1 -o comparison.{images}",
    "Python `load`": LOAD + "p.load('{net}.pt')",
    "Python `convert`": LOAD
    + "p.convert(p.NIN(p.Architecture(classes=('a', 'b'), width={width}, activation='relu')))",
    "Python `export`": LOAD + "p.export(p.load('{net}.pt'), out_dir='out')",
    "Python `assert_parity`": "from polu_export.testing import *; assert_parity('{net}.package')",
    "Python `Predictor.logits`": LOAD
    + "p.Predictor('small.package').logits(np.ones(({count}, 3, 32, 32), 'f'))",
}


def write_inputs(root: Path) -> None:
    for size, (width, side, classes) in NETWORKS.items():
        names = tuple(f"class{i}" for i in range(classes))
        polu_export.save(
            random_nin(width=width, size=(side, side), classes=names), root / f"{size}.pt"
        )
        for i in range(IMAGES[size]):
            if i % 32 == 0:
                pixels = (synthetic_inputs((3, 32, 32), seed=i + 1) * 255).astype(np.uint8)
            (folder := root / size / f"class{i % 10}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[i % 32].transpose(1, 2, 0)).save(folder / f"{i}.png")
        (root / f"{size}.split").mkdir()
        for split in ("train", "test"):
            (root / f"{size}.split" / split).symlink_to(root / size)


def measure(job: str, folder: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of a fresh process."""
    arguments = ["-c", job] if "import" in job else ["-m", "polu_cli", *shlex.split(job)]
    # A child starts with its parent's peak memory, so a small parent stands between.
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(-1).ru_maxrss / 1e3)"
    )
    done = subprocess.check_output(
        [sys.executable, "-c", launcher, sys.executable, *arguments], cwd=folder
    )
    seconds, megabytes = map(float, done.split())
    return seconds, megabytes


def predictor_overhead(package: Path) -> float:
    predictor = polu_export.Predictor(package, threads=1)
    bare = Session((package / predictor.file).read_bytes(), threads=1)
    x = synthetic_inputs(predictor.contract.shape)[:1]
    times = interleave(
        {"ours": lambda: predictor.logits(x), "bare": lambda: bare(x)}, 2, rounds=200
    )
    return 100 * (np.median(times["ours"]) / np.median(times["bare"]) - 1)


@click.command(help=__doc__)
def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(root := Path(scratch))
        rows = []
        for name, job in JOBS.items():
            (small, low), (large, high) = (
                measure(
                    job.format(net=size, images=size, count=IMAGES[size], width=NETWORKS[size][0]),
                    root,
                )
                for size in NETWORKS
            )
            rows.append([name, f"{small:.2f}", f"{large:.2f}", f"{low:.0f}", f"{high:.0f}"])
        print(table(["", "small, s", "large, s", "small, MB", "large, MB"], rows))
        for size in NETWORKS:
            print(f"Predictor adds {predictor_overhead(root / f'{size}.package'):.1f}% ({size})")


if __name__ == "__main__":
    main()
