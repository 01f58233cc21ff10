"""The table of ways to multiply."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Precision:
    """Its types are NumPy's."""

    input: str
    weight: str
    total: str
    pack: int  # how many products one lane adds at a time
    # A value's codes. One that cannot be negative is rounded by adding a half and cutting down.
    low: float = -math.inf
    high: float = math.inf
    largest_sum: float = math.inf
    transforms: bool = True  # whether it has room for the growth in Winograd's transforms
    centre: int = 0  # It is taken off each input before the products.

    def largest_code(self, terms: int) -> int:
        """For the inputs of a sum of so many products: a share that leaves the weights enough."""
        share = 2 ** math.floor(math.log2(4 * math.sqrt(self.largest_sum / terms)))
        return int(min(self.high, share))


FLOATS = Precision("float32", "float32", "float32", 1)
SHORTS = Precision("int16", "int16", "int32", 2, 1 - 2**15, 2**15 - 1, 2**31 - 1)
BYTES = Precision("uint8", "int8", "int32", 4, 0, 255, 2**31 - 1, transforms=False)
# By the inputs that a CPU's byte products take.
BYTE_FORMS = {"unsigned": BYTES, "signed": replace(BYTES, centre=128)}
