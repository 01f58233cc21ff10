"""The contract: how a picture becomes the input, and what the output means."""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np

from polu_export.data.class_names import Classes
from polu_export.data.dataset import Dataset, Rows
from polu_export.data.transform import Pixels, Transform, to_unit_range
from polu_export.errors import PoluError
from polu_export.package.artifacts import Form, Input
from polu_export.util.arrays import INPUT, OUTPUT, Array, Floats, per_channel

CONTRACT_KEY = "polu.contract"  # under which each model file holds it too
LUMA = (0.299, 0.587, 0.114)
_LEAST_COSINE = 0.99
_SLACK = 0.01

Task = Literal["classes", "binary", "multi-label", "features"]
Values = Literal["logits", "probabilities", "log-probabilities"]
_Shape = tuple[Annotated[int, msgspec.Meta(ge=1)], ...]


class Contract(msgspec.Struct, frozen=True, kw_only=True):
    """What every model file of a package takes and gives. Shapes leave out the batch axis."""

    input: str = INPUT
    dtype: Form = "float32"  # Files that take bytes take channels last.
    shape: _Shape  # channels first
    dynamic_size: bool = False
    resizes: bool = False  # whether the ONNX files take whole RGB pictures, and transform them
    # Whether the graph holds its preprocessing, for pixels in 0 to 1. If not, the scale is unknown.
    unit_range: bool
    assumed_range: bool = False  # whether it is given pictures in 0 to 1 even then
    mean: tuple[float, ...] | None = None  # for the record: the graph applies these itself
    std: tuple[float, ...] | None = None
    bgr: bool = False  # whether the network takes blue first; with `unit_range`, the graph swaps
    transform: Transform | None = None  # None if the input is no RGB or grey image
    output: str = OUTPUT
    output_shape: _Shape
    task: Task = "classes"
    values: Values = "logits"
    classes: tuple[str, ...] | None = None
    class_ids: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for names in filter(None, (self.classes, self.class_ids)):
            if self.task == "features" or len(names) != self.class_count:
                raise PoluError(
                    f"there are {len(names)} class names, but the network gives "
                    f"{list(self.output_shape)} {self.output_kind}"
                )

    @property
    def class_count(self) -> int:
        return 2 if self.task == "binary" else self.output_shape[0]

    @property
    def names(self) -> tuple[str, ...]:
        """Of the classes, which are their numbers if they have none."""
        count = 0 if self.task == "features" else self.class_count
        return self.classes or tuple(map(str, range(count)))

    @property
    def named_classes(self) -> Classes | None:
        return Classes(self.classes, self.class_ids) if self.classes else None

    @property
    def output_kind(self) -> str:
        if self.task == "features":
            return "features"
        return self.values if self.task == "classes" else f"{self.task} {self.values}"

    @property
    def file_shape(self) -> tuple[int, ...]:
        return (*self.shape[1:], self.shape[0]) if self.dtype == "uint8" else self.shape

    @property
    def form(self) -> Input:
        return "picture" if self.resizes else self.dtype

    def of_one_size(self) -> "Contract":
        """As it is for the files that take only `shape`."""
        return msgspec.structs.replace(self, dynamic_size=False, resizes=False)

    @property
    def colours(self) -> int:
        """Of a picture. A grey one may come without an axis for its channel."""
        return self.shape[0] if len(self.shape) == 3 else 1

    @property
    def takes_pictures(self) -> bool:
        return self.transform is not None and (self.unit_range or self.assumed_range)

    def for_pictures(self) -> Transform:
        if self.transform is None:
            raise PoluError(f"the network takes {list(self.shape)}, which is no RGB or grey image")
        if not self.takes_pictures:
            raise PoluError(
                "the scale of the network's input is unknown, so it cannot be given pictures: "
                "export it with --mean and --std (--mean 0 --std 1 if it takes 0 to 1)"
            )
        return self.transform

    def require_classes(self) -> None:
        if self.task == "features":
            raise PoluError(
                f"the network gives {list(self.output_shape)} features, not classes: the command "
                "`predict` and `Predictor.embed` give them"
            )

    def to_floats(self, pixels: Pixels) -> Floats:
        """A batch of RGB bytes as the network itself takes it."""
        if self.colours == 3:
            return to_unit_range(pixels)
        luma = np.array(LUMA, np.float32)[:, None, None]
        grey: Floats = (
            (to_unit_range(pixels) * luma).sum(axis=1, keepdims=len(self.shape) == 3).clip(0, 1)
        )
        return grey

    def to_pixels(self, floats: Array) -> Pixels:
        """Bytes, from floats in 0 to 1 or from those that the network is given once scaled."""
        self.for_pictures()
        if not (floats.min() >= -_SLACK and floats.max() <= 1 + _SLACK):
            floats = floats[:, ::-1] if self.bgr else floats
            mean, std = (per_channel(v, floats.ndim) for v in (self.mean or 0, self.std or 1))
            floats = floats * std + mean
        if not (floats.min() >= -_SLACK and floats.max() <= 1 + _SLACK):
            raise PoluError("the data must be pixels in 0 to 1, or be scaled by --mean and --std")
        pixels: Pixels = np.rint(floats.clip(0, 1) * 255).astype(np.uint8)
        return pixels

    def encode(self, floats: Floats) -> Array:
        """The network's input as the files take it."""
        if self.dtype == "float32":
            return floats
        return np.ascontiguousarray(np.moveaxis(np.rint(floats * 255), 1, -1), np.uint8)

    def decode(self, batch: Array) -> Floats:
        return batch if self.dtype == "float32" else to_unit_range(np.moveaxis(batch, -1, 1))

    def framed(self, batch: Array) -> Array:
        """For files that resize: pictures which their transform turns back into this batch."""
        if not (self.resizes and self.transform):
            return batch
        pictures = np.zeros((len(batch), *self.transform.resize, 3), np.uint8)
        pictures[:, *self.transform.window(self.transform.resize)] = batch
        return pictures

    def unframed(self, batch: Array) -> Array:
        if not (self.resizes and self.transform):
            return batch
        return batch[:, *self.transform.window(self.transform.resize), : self.colours]

    def from_pixels(self, pixels: Pixels) -> Array:
        """A batch of RGB bytes as the files take it."""
        if (self.dtype, self.shape[0]) == ("uint8", 3):
            return np.ascontiguousarray(np.moveaxis(pixels, 1, -1))
        return self.encode(self.to_floats(pixels))

    def scores(self, outputs: Floats) -> Array:
        """[batch, classes], in the order of the probabilities, but without their saturation."""
        if self.task != "binary":
            return outputs
        return np.hstack([np.zeros_like(outputs), outputs - self._half])

    def probabilities(self, outputs: Floats) -> Array:
        """[batch, classes]."""
        found: Array = outputs.astype(np.float64)
        if self.values == "log-probabilities":
            found = np.exp(found)
        elif self.values == "logits" and self.task == "classes":
            found = np.exp(found - found.max(axis=1, keepdims=True))
            found /= found.sum(axis=1, keepdims=True)
        elif self.values == "logits":
            found = np.exp(-np.logaddexp(0, -found))
        if self.task == "binary":
            found = np.hstack([1 - found, found])
        return found

    def require_finite(self, outputs: Floats, of: str = "some images") -> None:
        # The logarithm of a probability of zero is an answer.
        lowest = -np.inf if self.values == "log-probabilities" else np.finfo(np.float32).min
        if not (outputs.min() >= lowest and outputs.max() < np.inf):
            raise PoluError(f"the network gives non-finite outputs (NaN or infinity) for {of}")

    def same_answers(self, one: Floats, other: Floats) -> Array:
        """For each input: whether the class, or the set of labels, or the features agree."""
        if self.task == "features":
            a, b = (values.reshape(len(values), -1).astype(np.float64) for values in (one, other))
            lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
            same = (a * b).sum(axis=1) >= _LEAST_COSINE * lengths
        elif self.task == "multi-label":
            same = ((one > self._half) == (other > self._half)).all(axis=1)
        else:
            same = self.scores(one).argmax(axis=1) == self.scores(other).argmax(axis=1)
        return np.asarray(same)

    def labels_of(self, dataset: Dataset) -> Rows:
        self.require_classes()
        return dataset.labels_for(self.class_count, self.classes, self.class_ids)

    def label_sets_of(self, dataset: Dataset) -> list[tuple[int, ...]]:
        if self.task != "multi-label":
            return [(label,) for label in self.labels_of(dataset).tolist()]
        return dataset.label_sets_for(self.class_count, self.classes, self.class_ids)

    @property
    def _half(self) -> float:
        """The output that stands for an even chance."""
        return {"logits": 0.0, "probabilities": 0.5, "log-probabilities": -math.log(2)}[self.values]

    def describe(self) -> str:
        if self.resizes:
            return "uint8 [batch, height, width, 3], RGB pictures of any size"
        sizes = list(map(str, self.shape))
        if self.dynamic_size:
            sizes[1:] = "height", "width"
        colour = {3: "RGB ", 1: "grey "}[self.colours] if self.transform else ""
        if self.dtype == "uint8":
            return f"uint8 [batch, {', '.join([*sizes[1:], sizes[0]])}], {colour}in 0 to 255"
        meaning = f"{colour}in 0 to 1" if self.unit_range else "scaled as the network was trained"
        order = ", in BGR" * (self.bgr and not self.unit_range)
        return f"float32 [batch, {', '.join(sizes)}], {meaning}{order}"

    def describe_output(self) -> str:
        return f"float32 [batch, {', '.join(map(str, self.output_shape))}], {self.output_kind}"

    def differences(self, other: "Contract") -> list[tuple[str, str, str]]:
        """Each field that differs, with both values."""
        found = (
            (name, getattr(self, name), getattr(other, name)) for name in self.__struct_fields__
        )
        return [(name, _brief(a, b), _brief(b, a)) for name, a, b in found if a != b]

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Contract":
        return msgspec.json.decode(text, type=Contract)


def _brief(value: object, other: object) -> str:
    if isinstance(value, Transform):
        return value.describe()
    if isinstance(value, tuple) and isinstance(other, tuple) and len(value) > 8:
        at = next(
            (i for i, pair in enumerate(zip(value, other, strict=False)) if len({*pair}) > 1), 0
        )
        return f"{len(value)} entries with {value[at]!r} at {at}"
    return str(list(value) if isinstance(value, tuple) else value)
