"""The parity gate both ways: faults must be caught and located, correct exports must pass."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

import click
import numpy as np
import torch

import polu_export
from benchmarks.faults import FLOAT_FAULTS, seed_fault, wrong_int8_table
from benchmarks.networks import random_nin
from benchmarks.random_networks import random_network
from polu_cli.process import quiet
from polu_export import MismatchError
from polu_export.api.against import reference_from
from polu_export.api.check import check_package
from polu_export.api.options import FileChoice
from polu_export.frontend.hints import Hints
from polu_export.package.read import open_package
from polu_export.runtime.options import RunOptions
from polu_export.util.markdown import table

FLOAT_FILES = ("model.onnx", "model.fast.onnx", "model.native.so")
CASES = [(name, fault) for fault in FLOAT_FAULTS for name in FLOAT_FILES]
CASES.append(("model.int8.onnx", wrong_int8_table))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("checkpoint", type=Path)
@click.argument("package", type=Path)
@click.option("--seeds", default=3, show_default=True)
def faults(checkpoint: Path, package: Path, seeds: int) -> None:
    """Seed each fault into copies of PACKAGE, which was exported from CHECKPOINT with all files."""
    reference = reference_from(checkpoint, Hints(), open_package(package))
    counts: dict[str, Counter[str]] = {}
    for name, fault in CASES:
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as scratch:
                copy = shutil.copytree(package, Path(scratch, "package"))
                layer = seed_fault(copy, name, fault, seed)
                result = check_package(
                    open_package(copy), reference, choice=FileChoice((name,))
                ).files[0]
            found = result.first_fault
            counts.setdefault(fault.__name__.replace("_", " "), Counter()).update(
                seeded=1,
                caught=int(bool(result.problem)),
                located=int(bool(found and layer in (found.name, *found.includes))),
                logits=int(bool(result.logits[0].problem)),
            )
    rows = [
        [name, *(c[k] for k in ("seeded", "caught", "located", "logits"))]
        for name, c in counts.items()
    ]
    print(table(["fault", "seeded", "caught", "located", "caught by logits alone"], rows))


@main.command()
@click.option("--exports", default=200, show_default=True)
@click.option("--first", default=0, help="The first seed, to share the work between processes.")
@click.option("--native", is_flag=True, help="Include the native library.")
def alarms(exports: int, first: int, native: bool) -> None:
    """Export random networks, and check each again on other threads at another level."""
    false_alarms, closest = 0, Counter[str]()
    for seed in range(first, first + exports):
        random = np.random.default_rng(seed)
        low = float(random.choice([0.05, 0.05, 0.1, 0.25, 0.5, 1.0]))
        spread = (low, min(2.0, low * float(random.choice([1.2, 2, 10, 40]))))
        model = random_nin(
            seed,
            spread,
            width=float(random.choice([0.1, 0.25, 0.5, 1.0], p=[0.4, 0.3, 0.2, 0.1])),
            variant=str(random.choice(["signed", "mirrored"], p=[0.7, 0.3])),
            exponents=str(random.choice(["channel", "shared"], p=[0.8, 0.2])),
            preprocessing=str(random.choice(["standardize", "contrast"])),
            batch_norm=bool(random.integers(2)),
        )
        if spread[1] > 1:  # Eight such powers in a row would overflow float32, in torch too.
            for i in range(1, 9):
                model.features.get_submodule(f"conv{i}").weight.data *= 0.5
        example = torch.zeros(2, 3, 32, 32)
        if seed % 5:  # Through torch's other exporter, which is quicker.
            with quiet(), torch.no_grad():
                model = torch.jit.trace(model, example, check_trace=False)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                reports = [
                    polu_export.export(model, example, Path(scratch, "p"), native=native).parity
                ]
            except MismatchError as error:
                false_alarms += 1
                print(f"seed {seed}, exponents {spread}: {error}", flush=True)
                continue
            level = ("none", "basic", "extended", "all")[seed % 4]
            package, run = open_package(Path(scratch, "p")), RunOptions(1 + seed % 3)
            reports.append(
                check_package(package, choice=FileChoice(native=native), run=run, level=level)
            )
        if not reports[1].passed:
            false_alarms += 1
            print(f"seed {seed}, exponents {spread}: {reports[1].problems}", flush=True)
        for file in (file for report in reports for file in report.files):
            logits = file.logits[0]
            closest |= Counter(
                median=logits.median / logits.limits.median,
                largest=logits.largest / logits.limits.largest,
                layer=max(layer.error / layer.limit for layer in file.layers),
            )
    print(f"{false_alarms} false alarms in {exports} exports. Highest shares of a limit:")
    print(", ".join(f"{name} error {share:.2f}" for name, share in closest.items()))


@main.command()
@click.option("--exports", default=320, show_default=True)
@click.option("--first", default=0, help="The first seed, to share the work between processes.")
def networks(exports: int, first: int) -> None:
    """Export small networks of random layers, with the fp16 and the native file."""
    refused = 0
    for seed in range(first, first + exports):
        with tempfile.TemporaryDirectory() as scratch, quiet():
            try:
                polu_export.export(
                    *random_network(seed), Path(scratch, "p"), fp16=True, native=True
                )
            except polu_export.PoluError as error:
                refused += 1
                print(f"seed {seed}: {error}", flush=True)
    print(f"{refused} of {exports} exports were refused.")


if __name__ == "__main__":
    main()
