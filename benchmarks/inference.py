"""Our files beside every peer, in one interleaved run."""

import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

import polu_export
from benchmarks.networks import by_hand, mobilenet_v2, random_nin, replace_polus, resnet18
from benchmarks.rivals import Entry, Rivals, on_onnxruntime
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

NETWORKS = {
    "sample": (lambda: polu_export.load(Path(__file__).parent.parent / "samples" / "model.pt"), 32),
    "half-width": (lambda: random_nin(width=0.5), 32),
    "double-width": (lambda: random_nin(width=2.0), 32),
    "96x96": (random_nin, 96),
    "mirrored": (lambda: random_nin(variant="mirrored"), 32),
    "shared": (lambda: random_nin(exponents="shared"), 32),
    "40x40": (lambda: random_nin(width=0.75), 40),
    "resnet18": (resnet18, 224),
    "mobilenet-v2": (mobilenet_v2, 224),
}
SETTINGS = {
    "1 thread, batch 1": (1, 1),
    "2 threads, batch 1": (2, 1),
    "2 threads, batch 64": (2, 64),
}
FAST, INT8 = "model.fast.onnx", "model.int8.onnx"
NATIVE, NATIVE_INT = "model.native.so", "model.native-int.so"
# The peers that each of our files is held against.
_ANY = ("float32", "bf16", "int8")
AGAINST = {NATIVE: ("float32",), NATIVE_INT: _ANY, FAST: ("float32",), INT8: _ANY}


class Field:
    """Everything that runs one network. Integer files have as many 8-bit layers as they can."""

    def __init__(self, name: str, scratch: Path) -> None:
        build, side = NETWORKS[name]
        network, self.inputs = build(), synthetic_inputs((3, side, side))
        traced = trace(open_source(network, Hints(input_shape=(3, side, side))))
        job, self.reference = Job(traced.canonical.model, traced.contract), traced.reference.run
        int8 = job.finish(build_int8(*prepare(job.model, self.inputs[:, None]))[0])
        self.files = {FAST: job.fast, INT8: int8}
        with open_builder(job, find(NATIVE)) as builder:
            self.libraries = {NATIVE: builder.library()}
            builder.calibrate([self.inputs])
            self.libraries[NATIVE_INT] = builder.library()
        self.rivals = Rivals(replace_polus(copy.deepcopy(network), by_hand), self.inputs, scratch)

    def entries(self, threads: int, batch: int) -> Iterator[Entry]:
        for name, content in self.libraries.items():
            yield name, "ours", partial(Library, content, threads)
        for name in self.files:
            yield from on_onnxruntime(name, "ours", partial(self.files.get, name), threads, batch)
        yield from self.rivals.entries(threads, batch)

    def measure(
        self, threads: int, batch: int, skip: tuple[str, ...], rounds: int
    ) -> dict[str, tuple[str, float]]:
        """Each entry's precision and its median milliseconds per image."""
        torch.set_num_threads(threads)
        x = np.resize(self.inputs, (batch, *self.inputs.shape[1:]))
        expected, jobs, precisions = self.reference(x[:1]), {}, {}
        for name, precision, build in self.entries(threads, batch):
            if not any(word in name for word in skip):
                jobs[name], precisions[name] = partial(build(), x), precision
                if (
                    name in (FAST, NATIVE) or precision == "float32"
                ):  # Only the right answer counts.
                    np.testing.assert_allclose(
                        jobs[name]()[:1], expected, atol=0.02 * np.abs(expected).max()
                    )
        # The pause lets the last entry's idle threads stop spinning.
        times = interleave(jobs, 0.12 * rounds, rounds, pause=0.03)
        return {
            name: (precisions[name], 1000 * float(np.median(times[name])) / batch) for name in jobs
        }


def ratios(results: dict[str, tuple[str, float]]) -> list[str]:
    def best(*, start: str = "", precisions: tuple[str, ...] = ("ours",)) -> tuple[float, str]:
        return min(
            (ms, n) for n, (p, ms) in results.items() if n.startswith(start) and p in precisions
        )

    ours = {name: best(start=name)[0] for name in AGAINST}
    peers = {kinds: best(precisions=kinds) for kinds in AGAINST.values()}
    return [
        *(f"{ms:.2f} ms, {peers[AGAINST[name]][0] / ms:.1f}x" for name, ms in ours.items()),
        *(f"{ms:.2f} ms, {name}" for ms, name in peers.values()),
    ]


@click.command(help=__doc__)
@click.argument("networks", nargs=-1, type=click.Choice(list(NETWORKS)))
@click.option("--skip", multiple=True, help="Leave out the entries with this in their name.")
@click.option("--rounds", default=7, show_default=True)
def main(networks: tuple[str, ...], skip: tuple[str, ...], rounds: int) -> None:
    for name in networks or NETWORKS:
        with quiet(), tempfile.TemporaryDirectory() as scratch:
            field = Field(name, Path(scratch))
            columns = {
                label: field.measure(*setting, skip, rounds) for label, setting in SETTINGS.items()
            }
        entries = list(columns.values())[-1]
        rows = [
            [e, *(f"{c[e][1]:.2f}" if e in c else "" for c in columns.values())] for e in entries
        ]
        print(f"\n{table([f'{name}, ms per image', *SETTINGS], rows)}\n")
        header = [name, *AGAINST, "fastest float32 peer", "fastest peer"]
        print(
            table(header, [[label, *ratios(column)] for label, column in columns.items()]),
            flush=True,
        )


if __name__ == "__main__":
    main()
