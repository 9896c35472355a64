"""Call a CPU kernel from XLA.

A kernel's machine code is an attribute of its call, so it is part of the executable, in memory and
on disk. It is linked when XLA loads that executable, and is unlinked once XLA has dropped it.
"""

import ctypes
import itertools
import os
import threading
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np
from jax import Array

from loopgrad.ops.fused import handler, toolchain

ENTRY = "kernel"
_TARGET = "loopgrad_scan"

# Places in XLA's table of functions, and its code for an internal error
_CREATE_ERROR, _SET_STATE, _INTERNAL = 0, 7, 13

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_most_threads = c_int32(CORES)


class Team(Structure):
    """OpenMP's threads, for the kernels that XLA calls on the `leader` thread itself.

    `parallel` is the address of `GOMP_parallel`, or None to leave the work to XLA's threads. Either
    way, the leader's time in kernels adds to `nanoseconds`. Any mix of old and new fields is safe.
    """

    _fields_ = (("leader", c_size_t), ("parallel", c_void_p), ("nanoseconds", c_int64))


TEAM = Team()


def is_supported() -> bool:
    """llvmlite has no JITLink for Windows."""
    return os.name == "posix" and toolchain.architecture() in handler.ARCHITECTURES


def limit_threads(count: int) -> None:
    """No kernel that starts from now on takes more threads than this."""
    _most_threads.value = max(1, min(count, CORES))


def threads() -> int:
    return _most_threads.value


def call(
    code: bytes, tasks: int, scratch: int, operands: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
) -> list[Array]:  # fmt: skip
    """Run `ENTRY(arguments, task, thread)` for each task. The last argument is scratch memory."""
    _linker.register()
    count = min(tasks, CORES)
    kernel = jax.ffi.ffi_call(_TARGET, [*results, jax.ShapeDtypeStruct((count, scratch), np.uint8)])
    return [*kernel(*operands, code=code, tasks=np.int32(tasks), threads=np.int32(count))[:-1]]


def linked_kernels() -> int:
    """How many kernels are in memory, once those that XLA has dropped are freed."""
    return _linker.sweep()


def _structure(**fields: Any) -> Any:
    return type("Structure", (Structure,), {"_fields_": [*fields.items()]})


_HEAD: dict[str, Any] = {"size": c_size_t, "extension": c_void_p}
_Span = _structure(start=c_void_p, length=c_size_t)
_Scalar = _structure(dtype=c_int32, value=POINTER(c_int32))
_Attributes = _structure(code=POINTER(_Span), tasks=POINTER(_Scalar), threads=POINTER(_Scalar))
_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
_Api = _structure(**_HEAD, version=c_size_t * 3, internal=c_void_p, functions=_Function * 16)
_Frame = _structure(
    **_HEAD, api=POINTER(_Api), context=c_void_p, stage=c_int32, buffers=c_size_t * 10,
    names=c_size_t * 5, attributes=POINTER(_Attributes),
)  # fmt: skip
_NewError = _structure(**_HEAD, message=c_char_p, code=c_int32)
_NewState = _structure(**_HEAD, context=c_void_p, stage=c_int32, type=c_void_p, state=c_void_p)
_TypeInfo = _structure(**_HEAD, release=c_void_p)
_State = _structure(kernel=c_void_p, tasks=c_int32, threads=c_int32, is_released=c_int32)


class _Linker:
    def __init__(self) -> None:
        self._lock, self._names = threading.RLock(), map(str, itertools.count())
        self._kernels: list[tuple[Any, Any]] = []  # each one's state, and its library
        self._type_id, self._jit = c_int64(), None
        self._kept: list[Any] = [_most_threads, TEAM]

    def register(self) -> None:
        with self._lock:
            if self._jit is None:
                self._register()

    def _register(self) -> None:
        # XLA may drop an executable after Python has shut down, so all this is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        code = toolchain.for_host(handler.source(toolchain.architecture()))
        self._jit = toolchain.new_linker()
        library = self._link(
            code, "execute", "release", kind=self._type_id, most_threads=_most_threads, team=TEAM
        )
        self._execute = _Function(library["execute"])
        about = _TypeInfo(ctypes.sizeof(_TypeInfo), None, library["release"])
        instantiate = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))(self._instantiate)
        self._kept += [library, about, instantiate]
        capsule: Any = jax.ffi.pycapsule
        kind = {"type_id": ctypes.byref(self._type_id), "type_info": ctypes.byref(about)}
        jax.ffi.register_ffi_type(_TARGET, {k: capsule(x) for k, x in kind.items()}, "cpu")  # type: ignore[arg-type]
        stages = {"instantiate": instantiate, "execute": self._execute}
        jax.ffi.register_ffi_target(_TARGET, {k: capsule(x) for k, x in stages.items()}, "cpu")

    def _link(self, code: bytes, *exports: str, **imports: Any) -> Any:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, variable in imports.items():
            builder.import_symbol(name, ctypes.addressof(variable))
        return builder.link(self._jit, next(self._names))

    def sweep(self) -> int:
        with self._lock:
            self._kernels = [pair for pair in self._kernels if not pair[0].is_released]
            return len(self._kernels)

    def _instantiate(self, pointer: Any) -> int | None:
        frame = pointer.contents
        if frame.extension:  # XLA asks either stage for the handler's version.
            return self._execute(pointer)
        try:
            given = frame.attributes.contents
            code = ctypes.string_at(given.code[0].start, given.code[0].length)
            with self._lock:
                self.sweep()
                library = self._link(code, ENTRY)
                state = _State(library[ENTRY], given.tasks[0].value[0], given.threads[0].value[0])
                self._kernels.append((state, library))
            addresses = map(ctypes.addressof, (self._type_id, state))
            return _ask(frame, _SET_STATE, _NewState, frame.context, frame.stage, *addresses)
        except BaseException as error:  # ctypes would print it, and tell XLA nothing.
            return _ask(frame, _CREATE_ERROR, _NewError, repr(error).encode(), _INTERNAL)


def _ask(frame: Any, which: int, kind: Any, *fields: Any) -> int | None:
    return frame.api[0].functions[which](ctypes.byref(kind(ctypes.sizeof(kind), None, *fields)))


_linker = _Linker()
