"""What `torch.save` writes."""

import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from polu_export.errors import PoluError, explained

# What training scripts commonly save beside the weights, for the format that cannot be scanned.
_COMMON = ["argparse.Namespace", "numpy.dtype", "numpy.ndarray"] + [
    f"numpy.{core}.multiarray.{name}"
    for core in ("core", "_core")
    for name in ("scalar", "_reconstruct")
]
RESAVE = "in a program that you trust, save it with torch.save(model.state_dict(), path)"


class _Inert:
    """Stands in for an object that is restored from a tuple."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _AsMapping:
    """Stands in for any other class. An OrderedDict takes both items and attributes."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def load_pickle(path: Path) -> Any:
    """The file's tensors and containers. Nothing else that it names is imported or called."""
    zipped = zipfile.is_zipfile(path)
    with explained(f"{path.name} is damaged or cut off"):
        try:
            names = (
                torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else _COMMON
            )
            stand_ins = [(_Inert if n.startswith("numpy") else _AsMapping, n) for n in names]
            with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
                return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            what = named[1] if named else "objects other than tensors"
            raise PoluError(f"{path.name} holds {what}, which could run code: {RESAVE}") from error
