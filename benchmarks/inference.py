"""Our files beside every peer, in one interleaved run."""

import copy
import tempfile
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch

import polu_export
from benchmarks.networks import by_hand, mobilenet_v2, random_nin, replace_polus, resnet18
from benchmarks.rivals import Entry, Rivals, kept, on_onnxruntime
from benchmarks.zoo import settled
from polu_cli.process import quiet
from polu_export.compiler.int8.build import prepare
from polu_export.compiler.int8.rebuild import build_int8
from polu_export.compiler.job import Job
from polu_export.compiler.native.build import open_builder
from polu_export.data.synthetic import synthetic_inputs
from polu_export.frontend.hints import Hints
from polu_export.frontend.resolve import open_source
from polu_export.frontend.trace import trace
from polu_export.package.artifacts import find
from polu_export.runtime.backends.native import Library
from polu_export.runtime.timing import interleave
from polu_export.util.markdown import table

ORDINARY = "resnet18 resnet50 mobilenetv2_100 efficientnet_b0 convnext_atto vit_tiny_patch16_224"
NETWORKS = {
    "sample": (lambda: polu_export.load(Path(__file__).parent.parent / "samples" / "model.pt"), 32),
    "half-width": (lambda: random_nin(width=0.5), 32),
    "double-width": (lambda: random_nin(width=2.0), 32),
    "96x96": (random_nin, 96),
    "mirrored": (lambda: random_nin(variant="mirrored"), 32),
    "shared": (lambda: random_nin(exponents="shared"), 32),
    "40x40": (lambda: random_nin(width=0.75), 40),
    "resnet18-polu": (resnet18, 224),
    "mobilenet-v2-polu": (mobilenet_v2, 224),
    # As timm publishes them. They need the environment of `benchmarks.zoo`.
    **{name: (partial(settled, "timm", name, False), 224) for name in ORDINARY.split()},
}
SETTINGS = {
    "1 thread, batch 1": (1, 1),
    "2 threads, batch 1": (2, 1),
    "2 threads, batch 64": (2, 64),
}
FAST, INT8 = "model.fast.onnx", "model.int8.onnx"
NATIVE, NATIVE_INT16, NATIVE_INT = LIBRARIES = [
    f"model.native{k}.so" for k in ("", "-int16", "-int")
]
# The peers that each of our files is held against.
_FLOAT, _ANY = ("float32",), ("float32", "bf16", "int8")
AGAINST = {NATIVE: _FLOAT, NATIVE_INT16: _ANY[:2], NATIVE_INT: _ANY, FAST: _FLOAT, INT8: _ANY}


class Result(NamedTuple):
    precision: str
    ms: float  # the median for one image
    error: float  # relative to the largest output


class Field:
    """Everything that runs one network. Integer files have as many 8-bit layers as they can."""

    def __init__(self, network: torch.nn.Module, side: int, folder: Path) -> None:
        self.network, self.inputs, self.folder = network, synthetic_inputs((3, side, side)), folder
        by_others = replace_polus(copy.deepcopy(self.network), by_hand)
        self.rivals = Rivals(by_others, self.inputs, folder)

    @classmethod
    def named(cls, name: str, folder: Path) -> "Field":
        build, side = NETWORKS[name]
        return cls(build(), side, folder)

    @cached_property
    def job(self) -> Job:
        traced = trace(open_source(self.network, Hints(input_shape=self.inputs.shape[1:])))
        return Job(traced.canonical.model, traced.contract)

    def build(self, name: str) -> bytes:
        if name == FAST:
            return self.job.fast
        if name == INT8:
            return self.job.finish(build_int8(*prepare(self.job.model, self.inputs[:, None]))[0])
        builder = open_builder(self.job, find(name))
        if builder.artifact.needs_data:
            builder.calibrate([self.inputs])
        return builder.library()

    def entries(self, threads: int, batch: int) -> Iterator[Entry]:
        files = {
            name: partial(kept, self.folder / name, partial(self.build, name)) for name in AGAINST
        }
        for name in LIBRARIES:
            yield name, "ours", lambda name=name: Library(files[name](), threads)
        for name in (FAST, INT8):
            yield from on_onnxruntime(name, "ours", files[name], threads, batch)
        yield from self.rivals.entries(threads, batch)

    def measure(
        self, threads: int, batch: int, skip: tuple[str, ...], rounds: int
    ) -> dict[str, Result]:
        torch.set_num_threads(threads)
        x = np.resize(self.inputs, (batch, *self.inputs.shape[1:]))
        expected, jobs, precisions = self.network(torch.tensor(x[:1])).detach().numpy(), {}, {}
        errors = {}
        for name, precision, build in self.entries(threads, batch):
            if not any(word in name for word in skip):
                jobs[name], precisions[name] = partial(build(), x), precision
                errors[name] = np.abs(jobs[name]()[:1] - expected).max() / np.abs(expected).max()
                if name in (FAST, NATIVE) or precision == "float32":  # Only right answers count.
                    assert errors[name] <= 0.02, name
        # The pause lets the last entry's idle threads stop spinning.
        times = interleave(jobs, 0.12 * rounds, rounds, pause=0.03)
        return {
            name: Result(precisions[name], 1000 * np.median(times[name]) / batch, errors[name])
            for name in jobs
        }


def ratios(results: dict[str, Result]) -> Iterator[str]:
    """For each of our files: its time, and how many times as fast it is as its fastest peer."""
    for name, kinds in AGAINST.items():
        ours = [ms for entry, (_, ms, _) in results.items() if entry.startswith(name)]
        best, peer = min((ms, entry) for entry, (kind, ms, _) in results.items() if kind in kinds)
        yield f"{min(ours):.2f} ms, {best / min(ours):.2f}x {peer}" if ours else ""


@click.command(help=__doc__)
@click.argument("networks", nargs=-1, type=click.Choice(list(NETWORKS)))
@click.option("--skip", multiple=True, help="Leave out the entries with this in their name.")
@click.option("--setting", "settings", multiple=True, type=click.Choice(list(SETTINGS)))
@click.option("--rounds", default=7, show_default=True)
@click.option("--keep", type=Path, help="A folder in which built files are kept for the next run.")
def main(
    networks: tuple[str, ...],
    skip: tuple[str, ...],
    settings: tuple[str, ...],
    rounds: int,
    keep: Path | None,
) -> None:
    for name in networks or NETWORKS:
        with quiet(), tempfile.TemporaryDirectory() as scratch:
            (folder := Path(keep or scratch, name)).mkdir(parents=True, exist_ok=True)
            field = Field.named(name, folder)
            columns = {s: field.measure(*SETTINGS[s], skip, rounds) for s in settings or SETTINGS}
        entries = list(columns.values())[-1]
        rows = [
            [
                e,
                *(f"{c[e].ms:.2f}" if e in c else "" for c in columns.values()),
                f"{last.error:.1e}",
            ]
            for e, last in entries.items()
        ]
        print(f"\n{table([f'{name}, ms per image', *columns, 'error'], rows)}\n")
        rows = [[label, *ratios(column)] for label, column in columns.items()]
        print(table([name, *AGAINST], rows), flush=True)


if __name__ == "__main__":
    main()
