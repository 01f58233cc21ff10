"""Classify a folder with Ray Data: python ray_folder.py PACKAGE FOLDER RESULTS

The answers go to RESULTS/answers.parquet, which a later run replaces. On a cluster, every machine
must see the package and the folder at the same paths. RAY_ADDRESS names the cluster, and without it
Ray starts a local one.

When a cluster starts, Ray asks the cloud providers' metadata addresses where it is, even with usage
reports off. A file `ray_bootstrap_config.yaml` in the home folder prevents that; `{}` is enough.
"""

import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import ray

from polu_export import PoluError, Predictor, find_pictures


class Classify:
    def __init__(self, package: str) -> None:
        self.predictor = Predictor(package, threads=1)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        rows = [
            ("", 0.0, str(found))
            if isinstance(found, PoluError)
            else (found[0].label, found[0].probability, "")
            for found in self.predictor.predict_many(batch["bytes"])
        ]
        labels, probabilities, errors = map(list, zip(*rows, strict=True))
        return {
            "path": batch["path"],
            "label": labels,
            "probability": probabilities,
            "error": errors,
        }


if __name__ == "__main__":
    package, folder, results = (str(Path(name).resolve()) for name in sys.argv[1:])
    # Each path is named, since in a folder Ray passes over names such as a camera's _DSC0002.JPG.
    paths = [str(path) for path in find_pictures(folder)]
    # The files' own bytes, since Ray would not decode and resize as the package does.
    pictures = ray.data.read_binary_files(paths, include_paths=True)
    answers = pictures.map_batches(
        Classify, fn_constructor_args=[package], batch_size=64, compute=ray.data.ActorPoolStrategy()
    )
    table = pa.concat_tables(answers.iter_batches(batch_size=None, batch_format="pyarrow"))
    Path(results).mkdir(parents=True, exist_ok=True)
    pq.write_table(table, unfinished := Path(results, ".answers.parquet"))
    unfinished.replace(Path(results, "answers.parquet"))
