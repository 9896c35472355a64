"""A kernel for a CPU. Each of its tasks runs one tile of a scan's lanes through all the steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from llvmlite import ir

from loopgrad.ops.fused import arithmetic, loops, nests, runtime, streaming, tiling, toolchain
from loopgrad.ops.fused.emit import I8, I32, I64, POINTER, VOID, Emitter, Memory
from loopgrad.ops.fused.expressions import Buffer
from loopgrad.ops.fused.nests import Declined, Nest, Program, Statement
from loopgrad.ops.fused.tiling import CACHE_LINE, Processor, Tiling

_HERTZ = 3e9
_MOST_ON_STACK = 48 << 10

# XLA spreads each op of a step over the cores, which repays a step of this many cycles.
_LONG_STEP = 300_000
# Each tile reads all of a shared matrix at every step, so that has to stay in its core's cache.
_LARGEST_MATRIX = 1 << 20
# XLA has vector forms of some functions that we take from C's library.
_MOST_CALLS = 1024


@dataclass(frozen=True)
class Kernel:
    program: Program
    processor: Processor
    tiling: Tiling
    seconds: float  # a rough forecast

    def __call__(
        self, operands: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
    ) -> list[Array]:
        module, scratch = self.module()
        tasks = math.prod(self._grid)
        return runtime.call(toolchain.for_host(str(module)), tasks, scratch, operands, results)

    @property
    def _grid(self) -> list[int]:
        return [x.bounds[1] + 1 for x in self.program.tasks] or self.tiling.counts

    def module(self) -> tuple[ir.Module, int]:
        """With the bytes of scratch memory that each thread needs."""
        module, arguments = ir.Module(), self.program.arguments
        own = sorted(
            (x for x in nests.buffers_in(self.program.body) if x.is_local), key=self.tiling.bytes
        )
        sizes = [-(-self.tiling.bytes(x) // CACHE_LINE) * CACHE_LINE for x in own]
        small = int(np.searchsorted(np.cumsum(sizes), _MOST_ON_STACK))
        tile = self._tile(module, [*arguments, *own[small:]], own[:small])
        entry = ir.Function(module, ir.FunctionType(VOID, [POINTER, I32, I32]), runtime.ENTRY)
        (table, task, thread), b = entry.args, ir.IRBuilder(entry.append_basic_block())
        *pointers, scratch = (
            b.load(b.gep(table, [I64(i)], source_etype=POINTER), typ=POINTER)
            for i in range(len(arguments) + 1)
        )
        offset = b.mul(b.zext(thread, I64), I64(sum(sizes[small:])))
        for size in sizes[small:]:
            pointers.append(b.gep(scratch, [offset], source_etype=I8))
            offset = b.add(offset, I64(size))
        b.call(tile, [task, *pointers])
        b.ret_void()
        return module, sum(sizes[small:])

    def _tile(self, module: ir.Module, given: list[Buffer], on_stack: list[Buffer]) -> ir.Function:
        """A function of its own, so that it can say that its buffers do not overlap."""
        function = ir.Function(
            module, ir.FunctionType(VOID, [I32, *[POINTER] * len(given)]), "tile"
        )
        function.attributes.add("noinline")
        function.attributes.add("nounwind")
        (task, *pointers), b = function.args, ir.IRBuilder(function.append_basic_block())
        for pointer in pointers:
            pointer.add_attribute("noalias")
        emitter = Emitter(b, streamed=streaming.streamed(self.program))
        pointers += [emitter.array(x, math.prod(self.tiling.shape(x))) for x in on_stack]
        for buffer, pointer in zip([*given, *on_stack], pointers, strict=True):
            emitter.memory[buffer] = Memory(pointer, self.tiling.strides(buffer))
        # The last tile ends with the lanes, so it may repeat some of the one before.
        positions = loops.digits(emitter, task, self._grid)
        emitter.counters.update(zip(self.program.tasks, positions, strict=False))
        emitter.origins = [
            emitter.call("llvm.smin.i32", I32, b.mul(position, I32(size)), I32(lanes - size))
            for position, size, lanes in zip(
                positions, self.tiling.tile, self.tiling.lanes, strict=False
            )
        ]

        def write(body: Sequence[Statement]) -> None:
            for x in body:
                if isinstance(x, Nest):
                    loops.write_nest(emitter, x, tiling.schedule(x, self.tiling, self.processor))
                else:
                    loops.write_steps(emitter, x, write)

        write(self.program.body)
        b.ret_void()
        return function


def computes_in(dtype: np.dtype) -> bool:
    try:
        return arithmetic.stored_as(dtype) != np.float16 or toolchain.has_halves()
    except Declined:
        return False


def kernel_for_tasks(program: Program) -> Kernel:
    """For a program that has its own tasks, and so no lanes."""
    return Kernel(program, _host(), Tiling((), (), None), 0)


def kernel_for(program: Program) -> Kernel:
    """It raises `Declined` where XLA's loop would be faster."""
    processor = _host()
    best, cycles = tiling.best_tiling(program.body, program.lanes, program.steps, processor)
    if cycles > _LONG_STEP * program.steps and 2 * math.prod(best.counts) < processor.threads:
        raise Declined("its steps are large, and have too few lanes for the cores")
    calls = 0
    for nest, times in nests.nests_in(program.body, program.steps):
        calls += times * nests.size_of(nest.axes) * sum(x.op == "call" for x in nest.nodes)
        shared = [
            x for x, index in nest.loads if all(a.lane is None for i in index for a in i.axes)
        ]
        if nest.is_product and any(_bytes_of_step(x) > _LARGEST_MATRIX for x in shared):
            raise Declined("it multiplies by a large matrix")
        if not toolchain.has_halves() and any(x.dtype == np.float16 for x in nest.nodes):
            raise Declined("this processor cannot convert float16")
    if calls > _MOST_CALLS * program.steps:
        raise Declined("a step would call C's mathematics library for many elements")
    return Kernel(program, processor, best, cycles / _HERTZ)


def _host() -> Processor:
    return Processor(*toolchain.vectors(), runtime.threads())


def _bytes_of_step(buffer: Buffer) -> int:
    return math.prod(buffer.shape[buffer.is_stack :]) * buffer.dtype.itemsize
