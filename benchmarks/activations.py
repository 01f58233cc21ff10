"""The native libraries of the recipe `short`'s network with each activation, on one thread."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.inference import NATIVE, NATIVE_INT, Field
from benchmarks.networks import random_nin
from polu_cli.process import quiet
from polu_export.runtime.backends.native import Library
from polu_export.runtime.timing import interleave
from polu_export.util.markdown import table

ACTIVATIONS = {"relu": {}, "prelu": {}, "polu": {"scale": 32.0}, "gelu": {}}
FILES = (NATIVE, NATIVE_INT)


def main() -> None:
    jobs = {}
    with quiet():
        for name, more in ACTIVATIONS.items():
            field = Field(random_nin(activation=name, batch_norm=True, **more), 32, Path())
            for file in FILES:
                jobs[f"{name} {file}"] = partial(Library(field.build(file), 1), field.inputs[:1])
    times = interleave(jobs, 1, 9)
    rows = [
        [n, *(f"{1000 * np.median(times[f'{n} {f}']):.2f}" for f in FILES)] for n in ACTIVATIONS
    ]
    print(table(["ms per image", *FILES], rows))


if __name__ == "__main__":
    main()
