"""What a kernel computes, as plain data. Layers with equal kernels share their code.

A kernel is a core, which reads many places of its input for each output, and then a tail of
element-wise operations. Numbers such as weights and scales are never part of it: they are buffers.
"""

from dataclasses import dataclass

LANES = 16  # Channels are padded to a multiple of this, which every CPU's vector divides.
PACK = {"float32": 1, "int16": 2, "uint8": 4}  # how many products one lane adds at a time

Shape = tuple[int, int, int]  # channels, height, width
Pair = tuple[int, int]  # along the height, along the width


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Layout:
    shape: Shape
    strides: Shape  # in elements
    dtype: str = "float32"

    @property
    def is_wide(self) -> bool:
        """Whether channels lie side by side, in whole vectors."""
        return self.strides[0] == 1 and self.strides[2] >= round_up(self.shape[0], LANES)


@dataclass(frozen=True)
class Sliding:
    taps: Pair = (1, 1)
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)


@dataclass(frozen=True)
class Product:
    """A convolution. Buffers: the input, and the weights as `weights.pack` orders them."""

    window: Sliding  # Its taps may be fewer than the layer's, where one run covers a row of them.
    depth: int  # how many adjacent elements each tap multiplies
    groups: int = 1


@dataclass(frozen=True)
class Depthwise:
    """Each channel by itself. Buffers: the input, and for `weigh` the weights of each tap."""

    window: Sliding
    combine: str  # weigh, add or max


@dataclass(frozen=True)
class Across:
    """All channels of each pixel, combined."""

    combine: str  # add or max


@dataclass(frozen=True)
class Concat:
    axis: int
    sizes: tuple[int, ...]  # one for each buffer


@dataclass(frozen=True)
class Gather:
    """Buffers: the input, and two tables whose sum is the place to read."""


@dataclass(frozen=True)
class Tiling:
    step: int  # the side of a tile of outputs
    taps: int
    tiles: Pair
    before: Pair

    @property
    def side(self) -> int:
        return self.step + self.taps - 1


@dataclass(frozen=True)
class Spectrum:
    """Winograd's transform of the input, as [channels, tiles, terms].

    Buffers: the input and, for integers, each term's factor and then the largest code.
    """

    tiling: Tiling


@dataclass(frozen=True)
class Winograd:
    """Buffers: a spectrum, the weights and, for integers, each term's scale for each channel."""

    tiling: Tiling
    depth: int


Core = Product | Depthwise | Across | Concat | Gather | Spectrum | Winograd


@dataclass(frozen=True)
class Power:
    """How a PoLU is computed."""

    mirrored: bool
    steep: bool  # whether an exponent is so large that the power can leave float32's normal range
    rough: bool  # four digits, and finite inputs only


@dataclass(frozen=True)
class Operation:
    kind: str  # core, load, or a name in `kernels.elementwise`
    operands: tuple[int, ...] = ()  # earlier operations; for load, a buffer
    power: Power | None = None


@dataclass(frozen=True)
class Kernel:
    core: Core | None
    tail: tuple[Operation, ...]
    inputs: tuple[Layout, ...]  # the core's first
    output: Layout

    @property
    def multiplies_integers(self) -> bool:
        return isinstance(self.core, Product | Winograd) and self.inputs[0].dtype != "float32"
