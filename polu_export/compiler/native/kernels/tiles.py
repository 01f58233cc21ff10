"""How much of a layer a CPU keeps in its registers."""

import math
from dataclasses import dataclass
from itertools import product

from polu_export.compiler.native.specs import LANES, Shape, round_up


@dataclass(frozen=True)
class Cpu:
    lanes: int  # floats in a vector
    registers: int
    sums_four_bytes: bool = False  # whether one instruction adds four byte products to a lane
    unrolls: bool = True


@dataclass(frozen=True)
class Tile:
    vectors: int
    rows: int
    columns: int


def vector_count(cpu: Cpu, channels: int) -> int:
    return round_up(channels, LANES) // cpu.lanes


def choose_tile(
    cpu: Cpu, shape: Shape, spare: int = 1, group: int | None = None, whole: bool = False
) -> Tile:
    """The one that wastes least on edges and on loads. `spare` registers are left free.

    It lies within a `group` of so many channels, and a `whole` one has all the channels.
    """
    (_, height, width), count = shape, vector_count(cpu, shape[0])

    def cost(tile: Tile) -> float:
        pixels = tile.rows * tile.columns
        repeats = -(-height // tile.rows) * -(-width // tile.columns) * count // tile.vectors
        # Ten sums in flight hide the latency. Weights come from farther away than inputs.
        busy = max(tile.vectors * pixels, tile.vectors + pixels, min(10, cpu.registers * 2 // 3))
        return repeats * (busy + 0.7 * tile.vectors + 0.25 * pixels + 0.05 * tile.rows)

    tiles = (
        Tile(vectors, rows, columns)
        for vectors, rows, columns in product(range(1, 9), range(1, 5), range(1, 17))
        if math.gcd(count, (group or 0) // cpu.lanes) % vectors == 0
        if rows <= height and columns <= width
        if vectors * rows * columns + (vectors if rows * columns > 1 else 1) + spare
        <= cpu.registers
        if vectors == count or not whole
        # With more, LLVM keeps some sums in memory, at half the speed.
        if rows * columns <= 16 and vectors * rows * columns <= cpu.registers * 3 // 4
    )
    return min(tiles, key=cost)


def window_tile(cpu: Cpu, shape: Shape) -> Tile:
    """For a window that slides over each channel: pixels that share most of their loads."""
    rows = 2 if cpu.registers > 16 and shape[1] > 1 else 1
    return Tile(1, rows, _columns(shape[2], 8))


def map_tile(cpu: Cpu, shape: Shape, columns: int = 1) -> Tile:
    """For work that shares nothing between channels: enough vectors to overlap their latencies."""
    count = vector_count(cpu, shape[0])
    vectors = max(n for n in range(1, 6 if cpu.registers > 16 else 4) if count % n == 0)
    return Tile(vectors, 1, _columns(shape[2], min(columns, cpu.registers * 5 // 8 // vectors)))


def _columns(width: int, most: int) -> int:
    """Between `most` and half of it: the number that wastes least at the edge."""
    most = max(1, min(most, width))
    return min(range(-(-most // 2), most + 1), key=lambda n: -(-width // n) * (n + 1))
