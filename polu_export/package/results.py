"""What the gate finds, as plain data."""

import msgspec

from polu_export.util.text import some

_NO_TEST = "pictures that the model may have been trained on"


class Limits(msgspec.Struct, frozen=True):
    """Bounds on each input's largest output error: on their median, and on the worst of them."""

    median: float
    largest: float


class LogitResult(msgspec.Struct, frozen=True):
    inputs: str  # "golden", "data", or another size of golden inputs
    count: int
    agreement: float  # percent of inputs with the reference's answer
    median: float
    largest: float
    limits: Limits | None = None  # None for a lossy file on real images, which is judged by answer
    least_agreement: float = 0.0
    fault: str | None = None  # why a lossy file is past its budget

    @property
    def problem(self) -> str | None:
        if self.limits and not self.median <= self.limits.median:
            found = f"median logit error {self.median:.2g} is above {self.limits.median:.2g}"
        elif self.limits and not self.largest <= self.limits.largest:
            found = f"largest logit error {self.largest:.2g} is above {self.limits.largest:.2g}"
        elif self.agreement < self.least_agreement:
            found = f"agreement {self.agreement:.2f}% is below {self.least_agreement:.2f}%"
        elif self.fault:
            found = f"it {self.fault}"
        elif not self.largest < float("inf"):
            found = "non-finite logits"
        else:
            return None
        return f"{found} on {self.inputs} inputs"


class LayerResult(msgspec.Struct, frozen=True):
    name: str
    error: float
    limit: float
    channel: int  # the one with the largest error
    includes: tuple[str, ...] = ()  # earlier layers that this file computes in the same step

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


class LossyResult(msgspec.Struct, frozen=True):
    """How a lossy file did on images that calibration did not see. Figures are in percent."""

    images: int
    agreement: float
    float_top1: float | None
    top1: float | None
    max_drop: float
    # The layers that were left more exact to meet the budget.
    kept_in_float: tuple[str, ...] = ()
    kept_in_16_bits: tuple[str, ...] = ()
    # The estimated loss in points, and its 90% interval. Without them, the counts stand in.
    loss: float | None = None
    interval: tuple[float, float] | None = None
    pictures: str | None = None  # `held-out` or `validation`, if they are known to be
    fault: str | None = None  # why it is past its budget

    @property
    def drop(self) -> float:
        if self.loss is not None:
            return self.loss
        if self.float_top1 is None or self.top1 is None:
            return round(100 - self.agreement, 6)
        return round(self.float_top1 - self.top1, 6)

    def describe(self) -> str:
        pictures = f"{self.pictures} pictures" if self.pictures else _NO_TEST
        parts = [f"same answer as float on {self.agreement:.2f}% of {self.images} {pictures}"]
        if self.float_top1 is not None:
            parts.insert(0, f"top-1 {self.top1:.2f}% against {self.float_top1:.2f}% in float")
        if self.interval:
            low, high = self.interval
            parts.insert(0, f"estimated loss {self.loss:.2f} points ({low:.2f} to {high:.2f})")
        for form, layers in (("float", self.kept_in_float), ("16 bits", self.kept_in_16_bits)):
            parts += [f"kept in {form}: {some(layers, 8)}"] * bool(layers)
        return "; ".join(parts)


class FileResult(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    logits: tuple[LogitResult, ...] = ()
    layers: tuple[LayerResult, ...] = ()
    defect: str | None = None  # what is wrong with the file beside its numbers
    sha256: str | None = None
    seconds: float = 0.0

    @property
    def first_fault(self) -> LayerResult | None:
        return next((layer for layer in self.layers if not layer.passed), None)

    @property
    def problem(self) -> str | None:
        """One line that says what is wrong and where, or None for a pass."""
        if self.defect:
            return self.defect
        if fault := self.first_fault:
            also = f" (or {', '.join(fault.includes)}, computed with it)" if fault.includes else ""
            return (
                f"first wrong layer is {fault.name}{also}: "
                f"error {fault.error:.2g} in channel {fault.channel} is above {fault.limit:.2g}"
            )
        if not self.logits:
            return "nothing was compared"
        return next((found for result in self.logits if (found := result.problem)), None)


class Report(msgspec.Struct, frozen=True):
    reference: str
    provider: str
    files: tuple[FileResult, ...]
    skipped: dict[str, str] = {}  # the reason for each model file that was not run
    environment: dict[str, str] = {}  # the reference's checksum, the CPU, and versions

    @property
    def problems(self) -> list[str]:
        found = [f"{file.name}: {file.problem}" for file in self.files if file.problem]
        return found if self.files else ["no file was checked"]

    @property
    def passed(self) -> bool:
        return not self.problems

    def file(self, name: str) -> FileResult:
        return next(file for file in self.files if file.name == name)
