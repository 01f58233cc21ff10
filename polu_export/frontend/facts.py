"""What is known of a source's contract before it has been run. What is None is not known."""

from collections.abc import Sequence
from dataclasses import dataclass

from polu_export.data.class_names import Classes
from polu_export.data.transform import Transform
from polu_export.package.contract import Task, Values


@dataclass(frozen=True)
class Facts:
    shape: tuple[int, ...] | None = None  # of one input
    unit_range: bool = False  # whether it takes pixels in 0 to 1, or will once `mean` is applied
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool | None = None  # whether it was made for blue first
    transform: Transform | None = None
    classes: Classes | None = None
    task: Task | None = None
    values: Values | None = None
    output_key: str | None = None  # the usual one of several outputs


def is_image(shape: Sequence[int], unit_range: bool = False) -> bool:
    """Two axes alone are a grey picture once they are known to hold pixels."""
    return (len(shape) == 3 and shape[0] in (1, 3)) or (len(shape) == 2 and unit_range)
