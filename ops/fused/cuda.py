"""A scan's kernel for an NVIDIA GPU, in which each lane is a thread, or else a block of threads."""

import functools
import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from llvmlite import ir

from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused import loops, nests, toolchain
from loopgrad.ops.fused.emit import I8, I32, I64, POINTER, VOID, Emitter, Memory, Value
from loopgrad.ops.fused.expressions import Axis, Buffer
from loopgrad.ops.fused.loops import Range, Schedule
from loopgrad.ops.fused.nests import Declined, Nest, Program, Statement
from loopgrad.ops.fused.spreading import spread
from loopgrad.ops.tracing.jax_internals import launch_ptx

_WARP, _MOST_THREADS = 32, 512
_ALWAYS_FIT = 256  # So many threads fit in a block with any number of registers.
_SHARED_BYTES, _MOST_IN_REGISTERS = 48 << 10, 32
_MOST_ARGUMENTS = 500  # A kernel's parameters have 4 KiB.

# Rough figures for a large GPU, in seconds: an op that waits for the one before, an op among
# many, a barrier, and one of XLA's launches. They are estimates, not measurements.
_OP, _OP_AMONG_MANY, _BARRIER, LAUNCH = 2e-9, 5e-14, 4e-8, 4e-6
_LAUNCHES_OF_A_LOOP = 3
_COSTLY = {"exp": 20, "expm1": 20, "log": 35, "log1p": 45, "tanh": 35, "div": 8, "call": 40}

ENTRY = "loopgrad_kernel"


@dataclass(frozen=True)
class Kernel:
    program: Program
    block: int  # the threads of each lane's block, or 0 if a lane is one thread

    @functools.cached_property
    def body(self) -> Sequence[Statement]:
        return spread(self.program.body, self.block)

    @property
    def count(self) -> int:
        return math.prod(self.program.lanes)

    @property
    def threads(self) -> int:
        return self.block or (_WARP if self.count < 128 * 128 else 128)

    @property
    def blocks(self) -> int:
        return self.count if self.block else -(-self.count // self.threads)

    @property
    def seconds(self) -> float:
        """A rough forecast: the longer of one lane's way through the steps, and all the work."""
        chain = total = 0.0
        for nest, times in nests.nests_in(self.body, self.program.steps):
            rounds = -(-nests.size_of(_own(nest.outer)) // (self.block or 1))
            each = rounds * nests.size_of(nest.inner) * _ops(nest) * times
            chain += each * _OP + times * _BARRIER * bool(self.block)
            busy = _whole_warps(min(self.block, nests.size_of(_own(nest.outer)))) or 1
            total += each * busy * self.count * _OP_AMONG_MANY
        return max(chain, total) + LAUNCH

    def __call__(
        self, operands: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
    ) -> list[Array]:
        module, scratch = self.module()
        results = [*results, jax.ShapeDtypeStruct((max(1, scratch),), np.uint8)]
        return launch(str(module), self.blocks, self.threads, operands, results)[:-1]

    def module(self) -> tuple[ir.Module, int]:
        """With the bytes of scratch memory that the kernel takes after its results."""
        module, arguments = ir.Module(), self.program.arguments
        function = ir.Function(
            module, ir.FunctionType(VOID, [POINTER] * (len(arguments) + 1)), ENTRY
        )
        function.calling_convention = "ptx_kernel"
        emitter = Emitter(b := ir.IRBuilder(function.append_basic_block()), "__nv_")
        for buffer, pointer in zip(arguments, function.args, strict=False):
            pointer.add_attribute("noalias")
            emitter.memory[buffer] = Memory(pointer, e.strides_of(buffer.shape))
        thread, block = (
            emitter.call(f"llvm.nvvm.read.ptx.sreg.{x}.x", I32) for x in ("tid", "ctaid")
        )
        lane = block if self.block else b.add(b.mul(block, I32(self.threads)), thread)
        emitter.origins = loops.digits(emitter, lane, self.program.lanes)
        scratch = self._allocate(emitter, function.args[-1], b.zext(lane, I64))
        with b.if_then(b.icmp_signed("<", lane, I32(self.count))):
            self._write(emitter, thread, self.body)
        b.ret_void()
        return module, scratch

    def _allocate(self, emitter: Emitter, scratch: Value, lane: Value) -> int:
        """A lane's small buffers lie in registers or shared memory, and the others in scratch."""
        b, shared, used = emitter.builder, 0, 0
        own = (x for x in nests.buffers_in(self.body) if x.is_local)
        for buffer in sorted(own, key=lambda x: math.prod(_shape(x))):
            size, itemsize = math.prod(_shape(buffer)), buffer.dtype.itemsize
            strides, room = e.strides_of(_shape(buffer)), -(-size * itemsize // 8) * 8
            if not self.block and size <= _MOST_IN_REGISTERS:
                pointer = emitter.array(buffer, size)
            elif self.block and shared + room <= _SHARED_BYTES:
                array = ir.GlobalVariable(
                    b.module, ir.ArrayType(I8, room), buffer.name, addrspace=3
                )
                array.linkage, array.align, array.initializer = (
                    "internal",
                    8,
                    array.value_type(ir.Undefined),
                )
                pointer, shared = b.addrspacecast(array, POINTER), shared + room
            else:  # The threads of a warp then touch cells that lie side by side.
                offset = b.add(b.mul(lane, I64(room if self.block else itemsize)), I64(used))
                pointer, used = b.gep(scratch, [offset], source_etype=I8), used + room * self.count
                strides = strides if self.block else [n * self.count for n in strides]
            emitter.memory[buffer] = Memory(pointer, strides)
        return used

    def _write(self, emitter: Emitter, thread: Value, body: Sequence[Statement]) -> None:
        """The threads of a block meet between statements that conflict, and after the last."""
        running: list[Statement] = []

        def meet() -> None:
            if self.block and running:
                emitter.call("llvm.nvvm.barrier0", VOID)
            running.clear()

        for x in body:
            if any(nests.conflict(x, other) for other in running):
                meet()
            if isinstance(x, Nest):
                self._write_nest(emitter, thread, x)
                running.append(x)
            else:
                loops.write_steps(emitter, x, lambda steps: self._write(emitter, thread, steps))
        meet()

    def _write_nest(self, emitter: Emitter, thread: Value, nest: Nest) -> None:
        given, own = {axis: I32(0) for axis in nest.axes if axis.lane is not None}, _own(nest.outer)
        outer, inner = ([Range(axis, axis.size) for axis in axes] for axes in (own, nest.inner))
        if not self.block:
            return loops.write_nest(emitter, nest, Schedule(outer, inner, None, given))
        with emitter.loop(thread, I32(nests.size_of(own)), self.block) as i:
            given |= zip(own, loops.digits(emitter, i, [axis.size for axis in own]), strict=True)
            loops.write_nest(emitter, nest, Schedule([], inner, None, given))


def kernel_for(program: Program) -> Kernel:
    """It raises `Declined` where XLA's loop would be faster."""
    runs = [*nests.nests_in(program.body, program.steps)]
    if len(program.arguments) > _MOST_ARGUMENTS or math.prod(program.lanes) > e.LARGEST_INDEX // 2:
        raise Declined("it has too many arrays, or too many lanes")
    if toolchain.libdevice() is None and any(
        x.op == "call" for nest, _ in runs for x in nest.nodes
    ):
        raise Declined("CUDA's mathematics library, libdevice, was not found")
    widest = min(_MOST_THREADS, _whole_warps(max(nests.size_of(_own(x.axes)) for x, _ in runs)))
    blocks = {0, *(min(widest, warps * _WARP) for warps in (1, 4, 8)), widest}
    kernels = [Kernel(program, n) for n in sorted(blocks)]
    best = min(kernels, key=lambda kernel: kernel.seconds)
    launches = _LAUNCHES_OF_A_LOOP * program.steps + sum(times for _, times in runs)
    work = sum(
        times * nests.size_of(x.axes) * (1 if x.is_product else _ops(x)) for x, times in runs
    )
    if best.seconds > launches * LAUNCH + 2 * work * _OP_AMONG_MANY:
        raise Declined("its steps are large, and XLA's ops would fill the GPU better")
    return best


def launch(
    module: str,
    blocks: int,
    threads: int,
    operands: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
) -> list[Array]:
    name = f"loopgrad_{hashlib.sha256(module.encode()).hexdigest()[:16]}"
    ptx = toolchain.for_cuda(module).decode().replace(ENTRY, name)
    if threads > _ALWAYS_FIT:  # The driver then rations each thread's registers.
        ptx = re.sub(rf"\.entry {name}\([^)]*\)", rf"\g<0>\n.maxntid {threads}", ptx)
    return launch_ptx(ptx, name, blocks, threads, operands, results)


def _own(axes: Sequence[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.lane is None]


def _shape(buffer: Buffer) -> list[int]:
    """Of one lane's part."""
    return [n if lane is None else 1 for n, lane in zip(buffer.shape, buffer.lanes, strict=True)]


def _ops(nest: Nest) -> int:
    return len(nest.stores) + sum(_COSTLY.get(x.op, 1) for x in nest.nodes if x.args)


def _whole_warps(threads: int) -> int:
    return -(-threads // _WARP) * _WARP
