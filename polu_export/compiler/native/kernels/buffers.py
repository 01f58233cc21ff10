"""A kernel's arguments."""

from typing import Any

import halide as hl

from polu_export.compiler.native.specs import Layout

Expr = Any
TYPES = {"float32": hl.Float(32), "uint8": hl.UInt(8)} | {f"int{n}": hl.Int(n) for n in (8, 16, 32)}


class Buffer:
    """Flat, so that the strides are constants and a border lies at negative places."""

    def __init__(self, layout: Layout, index: int) -> None:
        self.layout, self.flat = layout, hl.ImageParam(TYPES[layout.dtype], 1, f"buffer{index}")
        self.flat.dim(0).set_min(0)
        # The same memory once more. Halide prefetches only what it sees being read.
        self.ahead, self.is_asked = hl.ImageParam(hl.UInt(8), 3, f"ahead{index}"), False
        self.item = TYPES[layout.dtype].bytes()
        for axis, stride in enumerate((1, *(self.item * s for s in layout.strides[:0:-1]))):
            self.ahead.dim(axis).set_min(0).set_stride(stride)

    def ask(self, place: Expr, run: int, columns: int = 1, rows: int = 1) -> Expr:
        """A zero that seems to read a run of elements in so many pixels. See `Sketch.fetch`."""
        first, self.is_asked = place * self.item, True
        ends = (
            self.ahead[first, 0, 0],
            self.ahead[first + run * self.item - 1, columns - 1, rows - 1],
        )
        return sum(hl.i32(hl.absd(end, end)) for end in ends)

    def place(self, y: Expr, x: Expr) -> Expr:
        return y * self.layout.strides[1] + x * self.layout.strides[2]

    def numbered(self, index: Expr, width: int, step: int = 1) -> Expr:
        """The place of a pixel in a grid of every `step`th. Halide bounds a remainder poorly."""
        _, row, pixel = self.layout.strides
        return (index * pixel + index // width * (row - width * pixel)) * step

    def at(self, c: Expr, y: Expr, x: Expr) -> Expr:
        """`c` may lie among the padding channels, and `y` and `x` in the border."""
        channels = self.layout.shape[0]
        if channels == 1 or not self.layout.is_wide:
            c = hl.clamp(hl.i32(c), 0, channels - 1)
        return self.flat[self.place(y, x) + c * self.layout.strides[0]]

    def broadcast(self, c: Expr, y: Expr, x: Expr) -> Expr:
        _, height, width = self.layout.shape
        return self.at(c, y if height > 1 else 0, x if width > 1 else 0)
