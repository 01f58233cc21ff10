"""`manifest.json`: what a package holds, what it takes and how it was verified."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np

from polu_export.data.images import Pixels, Size, to_input
from polu_export.errors import PoluError
from polu_export.package.results import Report
from polu_export.util.arrays import INPUT, OUTPUT, Floats

if TYPE_CHECKING:
    from polu_export.data.open import Dataset

FORMAT = "polu-export package"
VERSION = 1

MANIFEST, GOLDEN, README = "manifest.json", "golden.npz", "README.md"
PLAIN, FAST, INT8 = "model.onnx", "model.fast.onnx", "model.int8.onnx"
TORCHSCRIPT, PT2 = "model.torchscript", "model.pt2"
# The short names that `--file` takes, in the order in which a default is chosen.
MODELS = {"fast": FAST, "onnx": PLAIN, "int8": INT8, "torchscript": TORCHSCRIPT, "pt2": PT2}


class Contract(msgspec.Struct, frozen=True, kw_only=True):
    """What every model file of a package takes and gives."""

    input: str = INPUT
    dtype: str = "float32"
    shape: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]  # without the batch axis
    # True when the graph holds its preprocessing, so that inputs must lie in 0 to 1.
    unit_range: bool
    output: str = OUTPUT
    class_count: int
    classes: tuple[str, ...] | None

    def __post_init__(self) -> None:
        if self.classes is not None and len(self.classes) != self.class_count:
            raise PoluError(
                f"there are {len(self.classes)} class names, but the network gives "
                f"{self.class_count} logits"
            )

    @property
    def image_size(self) -> Size:
        if len(self.shape) != 3 or self.shape[0] not in (1, 3):
            raise PoluError(
                f"the network takes {list(self.shape)}, which is not an RGB or grey image"
            )
        return self.shape[1], self.shape[2]

    def from_pixels(self, pixels: Pixels) -> Floats:
        """A batch of RGB bytes as the network takes it."""
        if self.shape[0] == 3:
            return to_input(pixels)
        luma = np.array([0.299, 0.587, 0.114], np.float32)[:, None, None]
        grey: Floats = (to_input(pixels) * luma).sum(axis=1, keepdims=True).clip(0, 1)
        return grey

    def batches(self, dataset: "Dataset", batch: int | None = None) -> Iterator[Floats]:
        return map(self.from_pixels, dataset.batches(self.image_size, batch))

    def describe(self) -> str:
        meaning = {3: "RGB ", 1: "grey "}.get(self.shape[0], "") if len(self.shape) == 3 else ""
        meaning = f"{meaning}in 0 to 1" if self.unit_range else "scaled as the network was trained"
        return f"{self.dtype} [batch, {', '.join(map(str, self.shape))}], {meaning}"


class Int8Result(msgspec.Struct, frozen=True):
    """How the int8 file did on images that calibration did not see. Figures are in percent."""

    images: int
    agreement: float
    float_top1: float | None
    int8_top1: float | None
    max_drop: float
    kept_in_float: tuple[str, ...]

    @property
    def drop(self) -> float:
        """Without labels, every changed answer counts as lost."""
        if self.float_top1 is None or self.int8_top1 is None:
            return round(100 - self.agreement, 6)
        return round(self.float_top1 - self.int8_top1, 6)

    def describe(self) -> str:
        text = f"same class as float on {self.agreement:.2f}% of {self.images} held-out images"
        if self.float_top1 is not None:
            text = f"top-1 {self.int8_top1:.2f}% against {self.float_top1:.2f}% in float; {text}"
        return (
            f"{text}; kept in float: {', '.join(self.kept_in_float)}"
            if self.kept_in_float
            else text
        )


class File(msgspec.Struct, frozen=True):
    sha256: str
    size: int


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    written_with: dict[str, str]
    contract: Contract
    variant: str | None  # None for a network without PoLU
    architecture: dict[str, Any] | None  # None for a network that is not ours
    near_misses: tuple[str, ...]
    files: dict[str, File]
    int8: Int8Result | None
    parity: Report

    @property
    def models(self) -> list[str]:
        return [name for name in self.files if name in MODELS.values()]
