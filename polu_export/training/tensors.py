"""A data set as one tensor in memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

from polu_export.data.open import Dataset
from polu_export.errors import PoluError
from polu_export.models.architecture import Architecture
from polu_export.util.progress import progress

MAX_BYTES = 16 * 2**30


@dataclass(frozen=True)
class Tensors:
    pixels: Tensor  # uint8 [images, 3, height, width]
    labels: Tensor


def load_tensors(dataset: Dataset, architecture: Architecture, device: torch.device) -> Tensors:
    height, width = architecture.size
    if len(dataset) * 3 * height * width > MAX_BYTES:
        raise PoluError(
            f"{len(dataset)} images of {height}x{width} pass the limit of 16 GiB in memory: "
            "lower --size or --limit"
        )
    # Classes that were named by their numbers still match data that has no names.
    labels = dataset.labels_for(architecture.classes, len(architecture.classes))
    pixels = torch.empty((len(dataset), 3, height, width), dtype=torch.uint8, device=device)
    start = 0
    with progress("Reading images", len(dataset)) as advance:
        for batch in dataset.batches(architecture.size):
            pixels[start : start + len(batch)] = torch.from_numpy(batch)
            start += len(batch)
            advance(len(batch))
    return Tensors(pixels, torch.tensor(labels, device=device))
