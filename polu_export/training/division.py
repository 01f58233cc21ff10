"""Which pictures a run validates on, and how often it trains on each of the others."""

import numpy as np

from polu_export.data.dataset import Dataset, Rows
from polu_export.data.open import DataSource
from polu_export.errors import PoluError
from polu_export.training.settings import Settings

MAX_VALIDATION = 2000


def has_own_validation(data: DataSource) -> bool:
    found = data.split("validation")
    return bool(found and found.classes)


def validation_and_training(data: DataSource, settings: Settings) -> tuple[Dataset, Dataset]:
    by_class = settings.validation != "drawn"
    dataset = data.open("train").sample(settings.limit, by_class)
    if settings.validation == "own":
        if not (own := data.split("validation")):
            raise PoluError(f"the run began with other data: {data} has no validation split")
        return own.sample(MAX_VALIDATION, by_class), dataset
    count = min(MAX_VALIDATION, max(1, len(dataset) // 10))
    parts = dataset.hold_out(count) if by_class else dataset.divide(count)
    if not len(parts[0]):
        raise PoluError("every class has only one picture, so none is left to validate on")
    return parts


def balanced(labels: Rows) -> Rows:
    """Every row, and those of a rare class again until it has half the average class's count."""
    counts = np.bincount(labels)
    least = len(labels) // (2 * np.count_nonzero(counts))
    rare = np.flatnonzero((counts > 0) & (counts < least))
    again = [np.resize(np.flatnonzero(labels == c), least - counts[c]) for c in rare]
    return np.concatenate([np.arange(len(labels)), *again])
