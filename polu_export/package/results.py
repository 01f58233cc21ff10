"""What the gate finds, as plain data."""

import msgspec


class Limits(msgspec.Struct, frozen=True):
    """Bounds on each input's largest logit error: on their median, and on the worst of them."""

    bulk: float
    tail: float


class LogitResult(msgspec.Struct, frozen=True):
    inputs: str  # "golden" or "data"
    count: int
    agreement: float  # percent of inputs with the reference's class
    bulk: float
    tail: float
    limits: Limits | None = None  # None for int8 on real images, which is judged by class
    least_agreement: float = 0.0

    @property
    def problem(self) -> str | None:
        if self.limits and not self.bulk <= self.limits.bulk:
            found = f"median logit error {self.bulk:.2g} is above {self.limits.bulk:.2g}"
        elif self.limits and not self.tail <= self.limits.tail:
            found = f"largest logit error {self.tail:.2g} is above {self.limits.tail:.2g}"
        elif self.agreement < self.least_agreement:
            found = f"agreement {self.agreement:.2f}% is below {self.least_agreement:.2f}%"
        else:
            return (
                None if self.tail < float("inf") else f"non-finite logits on {self.inputs} inputs"
            )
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


class FileResult(msgspec.Struct, frozen=True):
    name: str
    logits: tuple[LogitResult, ...] = ()
    layers: tuple[LayerResult, ...] = ()

    @property
    def first_fault(self) -> LayerResult | None:
        return next((layer for layer in self.layers if not layer.passed), None)

    @property
    def problem(self) -> str | None:
        """One line that says what is wrong and where, or None for a pass."""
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

    @property
    def problems(self) -> list[str]:
        found = [f"{file.name}: {file.problem}" for file in self.files if file.problem]
        return found if self.files else ["no file was checked"]

    @property
    def passed(self) -> bool:
        return not self.problems

    def file(self, name: str) -> FileResult:
        return next(file for file in self.files if file.name == name)
