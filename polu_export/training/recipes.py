"""The recipes, as plain data: fields of `Settings`, and of `Architecture` for a new NIN."""

from typing import Any

_SHORT: dict[str, Any] = {
    "epochs": 5,
    "optimizer": "muon",
    "schedule": "linear",
    "learning_rate": 0.04,
    "weight_decay": 0.03,
    "label_smoothing": 0.1,
    "shift": 2,
    "batch_norm": True,
    # After batch norm, a plain PoLU's negative branch is as large as its positive one.
    "scale": 32.0,
    "learns_scale": True,
    "dropout": 0.0,
    "preprocessing": "standardize",
}
RECIPES: dict[str, dict[str, Any]] = {
    "short": _SHORT,
    # The scale makes a short run learn faster, but gains nothing over 20 epochs.
    "long": _SHORT
    | {"epochs": 20, "weight_decay": 0.06, "shift": 3, "trim": 8, "max_slope": 1.0, "scale": None},
    "paper": {
        # From the paper:
        "optimizer": "sgd",
        "learning_rate": 0.04,
        "weight_decay": 5e-4,
        "label_smoothing": 0.0,
        "shift": 4,
        "batch_norm": False,
        # What it leaves unsaid, from MatConvNet's NIN example:
        "epochs": 103,
        "schedule": "stages",
        "bias_rate": 10.0,
        "head_rate": 0.001,
        "head_gain": 0.1,
        "dropout": 0.5,
        "whole_windows": True,
        "preprocessing": "pixel-zca",
    },
    "finetune": {
        "epochs": 6,
        "batch_size": 32,
        "optimizer": "adam",
        "schedule": "linear",
        "learning_rate": 0.003,
        "weight_decay": 0.0,
        "label_smoothing": 0.1,
        "shift": 2,
        "freeze_norms": True,
        "leeway": 1.0,
        "calibrate": True,
    },
}
