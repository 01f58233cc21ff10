"""The names that people give to the parts of a data set."""

import re
from typing import Literal

from polu_export.errors import PoluError

Split = Literal["train", "validation", "test"]

_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainset", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "valset", "dev"), "validation"),
    **dict.fromkeys(("eval", "evaluation", "development"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "heldout"), "test"),
}


class NoSuchSplitError(PoluError):
    """The data is divided into splits, and this is not one of them."""


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_of(name: str) -> Split | None:
    """The split that a name such as `seg_train`, `TestSet` or `val2017` speaks of."""
    found = {_WORDS[word] for word in words_of(name) if word in _WORDS}
    if found == {"train", "validation"}:
        return "train"
    return found.pop() if len(found) == 1 else None


def is_plain_split(name: str) -> bool:
    return name.lower() in _WORDS
