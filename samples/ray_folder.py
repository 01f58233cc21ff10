"""Classify a folder with Ray Data: python ray_folder.py PACKAGE FOLDER RESULTS

On a cluster, every machine must see the package at the same path. RAY_ADDRESS names the cluster,
and without it Ray starts a local one.
"""

import sys
from pathlib import Path
from typing import Any

import ray

from polu_export import PoluError, Predictor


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
    # The files' own bytes, since Ray would not decode and resize as the package does.
    pictures = ray.data.read_binary_files(folder, include_paths=True)
    answers = pictures.map_batches(
        Classify, fn_constructor_args=[package], batch_size=64, compute=ray.data.ActorPoolStrategy()
    )
    answers.write_parquet(results)
