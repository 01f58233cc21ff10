"""PoLU-NIN and its baselines, `convert`, and our checkpoint."""

from typing import Literal

Activation = Literal["polu", "relu", "leaky-relu", "prelu", "elu", "gelu"]
Exponents = Literal["channel", "shared", "fixed"]
Preprocessing = Literal["standardize", "contrast", "zca", "pixel-zca"]
