"""A kernel while its core defines it.

`c` is a channel within a block, and `b` the block. `x` and `y` are pixels or, for Winograd, tiles.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import halide as hl

from polu_export.compiler.native.kernels.buffers import TYPES, Buffer, Expr
from polu_export.compiler.native.kernels.elementwise import apply_tail
from polu_export.compiler.native.kernels.tiles import Cpu, vector_count
from polu_export.compiler.native.specs import CACHE, Kernel
from polu_export.runtime.tracing import Probe

c, b, x, y, lane, vector, task = hl.vars("c b x y lane vector task")
SHIFT = hl.TailStrategy.ShiftInwards
# On a CPU this means the stack at worst. `Stack` itself turns to the heap above 16 KB.
LOCAL = hl.MemoryType.Register
_FEATURES = "no_runtime-no_asserts-no_bounds_query-user_context"
_SHARED_FROM = 4096  # vector operations: less is not worth waking another thread for
_CACHED_WEIGHTS = CACHE // 2  # bytes that stay in a core's second-level cache beside its inputs


@dataclass(frozen=True)
class Block:
    cpu: Cpu
    vectors: int

    @property
    def size(self) -> int:
        return self.vectors * self.cpu.lanes

    @property
    def channel(self) -> Expr:
        return b * self.size + c

    def vectorize(self, stage: Any) -> Any:
        """LLVM loads a vector of any other size than a power of two element by element."""
        return stage.vectorize(c, self.cpu.lanes).unroll(c).never_partition_all()


class Sketch:
    def __init__(self, kernel: Kernel, cpu: Cpu) -> None:
        self.kernel, self.cpu, self.shape = kernel, cpu, kernel.output.shape
        self.buffers = [Buffer(layout, index) for index, layout in enumerate(kernel.inputs)]
        self.probe = Probe(*(hl.Param(hl.UInt(32), name) for name in Probe._fields))
        self.out, self._halfway = hl.Func("out"), None
        self.result = Buffer(kernel.output, len(self.buffers))

    def tail(
        self, core: Expr, variables: Sequence[Any], at: Sequence[Expr], inside: Expr = None
    ) -> Any:
        """A function for the tail of `core`, whose other operands are read `at` that place."""
        loads, value = [buffer.broadcast(*at) for buffer in self.buffers], hl.Func("value")
        value[variables], self._halfway = apply_tail(
            self.kernel, core, loads, self.probe, variables, inside
        )
        return value

    def scatter(self, place: Any, value: Any, at: Sequence[Any]) -> Any:
        """Store each value in its place. `at` is made of an `RDom`, and starts with channels."""
        self.out[c] = hl.undef(TYPES[self.kernel.output.dtype])
        self.out[place[at]] = value[at]
        self.out.output_buffer().dim(0).set_min(0)
        stage = self.out.update().allow_race_conditions().never_partition_all()
        return stage.vectorize(at[0], self.cpu.lanes).unroll(at[0])

    def distant(self) -> list[Buffer]:
        """The output and the tail's operands of its shape, if they are far away in memory."""
        loaded = (self.buffers[op.operands[0]] for op in self.kernel.tail if op.kind == "load")
        alike = (x for x in (self.result, *loaded) if x.layout.shape == self.shape)
        return [x for x in alike if x.layout.distant and x.layout.is_wide]

    def fetch(self, stage: Any, loop: Any, buffers: Sequence[Buffer]) -> None:
        """At each turn of the loop, prefetch what has been asked of these buffers."""
        at, safely = hl.VarOrRVar(loop), hl.PrefetchBoundStrategy.NonFaulting
        for buffer in (buffer for buffer in buffers if buffer.is_asked):
            stage.prefetch(buffer.ahead, at, at, hl.Expr(0), safely)

    def pause(self, level: Any, block: Block) -> None:
        """PoLU's chain of operations is too long for a CPU to overlap many. Two loops halve it."""
        if self._halfway is not None:
            block.vectorize(self._halfway.compute_at(self.out, level).store_in(LOCAL))

    def share(self, stage: Any, outer: Any, work: float) -> None:
        """Among threads, if each output takes enough `work`."""
        if math.prod(self.shape) / 16 * (work + 4 * len(self.kernel.tail)) >= _SHARED_FROM:
            stage.parallel(outer)

    def keeps_weights(self, terms: int, share: float = 1) -> bool:
        """Whether the weights stay in this share of the cache, if each channel has so many."""
        size = self.shape[0] * terms * 4 // self.kernel.core.precision.pack
        return size <= share * _CACHED_WEIGHTS

    def place(self, block: Block | None, *axes: tuple[Any, int, int]) -> None:
        """The output's axes after its channels, with sizes and strides: by default, its pixels."""
        (channels, height, width), (step, row, pixel) = self.shape, self.kernel.output.strides
        first = [(c, channels, step)]
        if block:
            count = vector_count(self.cpu, channels) // block.vectors
            first = [(c, block.size, 1), (b, count, block.size)]
        for i, (name, size, stride) in enumerate(
            [*first, *(axes or [(x, width, pixel), (y, height, row)])]
        ):
            self.out.bound(name, 0, size).output_buffer().dim(i).set_bounds(0, size).set_stride(
                stride
            )

    def compile(self, path: Path, name: str, target: Sequence[str]) -> None:
        """To assembly or to an object, as the path's suffix says."""
        ahead = (buffer.ahead for buffer in (*self.buffers, self.result))
        arguments = [*self.probe, *ahead, *(buffer.flat for buffer in self.buffers)]
        write = self.out.compile_to_assembly if path.suffix == ".s" else self.out.compile_to_object
        write(str(path), arguments, name, hl.Target("-".join([*filter(None, target), _FEATURES])))
