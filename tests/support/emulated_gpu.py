"""Run the code of a GPU kernel on the CPU, with a check for races and for stray accesses.

The LLVM text that would become PTX is compiled for this processor instead, with a call into
`emulated_gpu.cpp` before each load and store.
"""

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from loopgrad.ops.fused import cuda, toolchain

_OPERAND, _RESULT, _OF_BLOCK, _OF_THREAD = range(4)
_HOOKS = [f"emulated_{name}" for name in ("tid", "ctaid", "barrier", "region", "touch")]
_ACCESS = re.compile(r'^  (?:\S+ = (load)|store) .*, ptr (%"[^"]+"), align (\d+)$', re.M)
_SHARED = re.compile(r'^  (%\S+) = addrspacecast .*@"([^"]+)" to ptr$', re.M)
_PRIVATE = re.compile(r"^  (%\S+) = alloca (\[.*\]), align \d+$", re.M)
_lock, _names = threading.Lock(), map(str, itertools.count())


@functools.cache
def _runtime():
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_suffix(".cpp"), f"{folder}/emulated_gpu.so"
        subprocess.run(
            ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", source, "-o", path], check=True
        )
        library = ctypes.CDLL(path)
    library.emulated_launch.restype = ctypes.c_char_p
    return library, toolchain.new_linker()


def _instrumented(text, count):
    def region(match, kind, which):
        size = f"ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i64)"
        return f"{match[0]}\n  call void @emulated_region(ptr {match[1]}, i64 {size}, i32 {which})"

    def touch(match):
        arguments = f"ptr {match[2]}, i32 {match[3]}, i32 {int(not match[1])}"
        return f"  call void @emulated_touch({arguments})\n{match[0]}"

    shared = dict(re.findall(r'^@"([^"]+)" = .* global (\[\d+ x i8\])', text, re.M))
    text = _SHARED.sub(lambda x: region(x, shared[x[2]], _OF_BLOCK), text)
    text = _PRIVATE.sub(lambda x: region(x, x[2], _OF_THREAD), text)
    text = _ACCESS.sub(touch, text).replace("ptx_kernel ", "").replace("__nv_", "")
    text = re.sub(r"llvm\.nvvm\.(?:read\.ptx\.sreg\.)?([a-z]+)(?:\.x|0)", r"emulated_\1", text)
    text = (
        text.replace("noalias ", "")
        .replace(" addrspace(3)", "")
        .replace("addrspacecast", "bitcast")
    )
    arguments = ", ".join(f"ptr %a{i}" for i in range(count))
    lines = [
        "declare void @emulated_touch(ptr, i32, i32)",
        "declare void @emulated_region(ptr, i64, i32)",
        "define void @entry(ptr %table) {",
        f"%all = load [{count} x ptr], ptr %table",
        *(f"%a{i} = extractvalue [{count} x ptr] %all, {i}" for i in range(count)),
        f"call void @{cuda.ENTRY}({arguments})",
        "ret void }",
    ]
    return "\n".join([text, *lines])


def run(module, blocks, threads, types, *operands):
    """On NumPy arrays. It raises `RuntimeError` for a fault."""
    library, jit = _runtime()
    builder = llvm.JITLibraryBuilder().add_current_process().export_symbol("entry")
    builder.add_object_img(toolchain.for_host(_instrumented(module, len(operands) + len(types))))
    for name in _HOOKS:
        builder.import_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    results = [np.full(x.shape, 77).astype(x.dtype) for x in types]
    arrays = [*(np.array(x, order="C") for x in operands), *results]
    addresses = [ctypes.c_void_p(x.ctypes.data) for x in arrays]
    with _lock:
        linked = builder.link(jit, next(_names))
        for i, (address, x) in enumerate(zip(addresses, arrays, strict=True)):
            kind = _OPERAND if i < len(operands) else _RESULT
            library.emulated_region(address, ctypes.c_long(x.nbytes), kind)
        table = (ctypes.c_void_p * len(arrays))(*addresses)
        if fault := library.emulated_launch(
            ctypes.c_void_p(linked["entry"]), table, blocks, threads
        ):
            raise RuntimeError(fault.decode())
    return results


def launch(module, blocks, threads, operands, results):
    """It stands in for `cuda.launch`."""

    def callback(_context, outputs, *inputs):
        found = run(module, blocks, threads, results, *map(np.asarray, inputs))
        for output, y in zip(outputs, found, strict=True):
            np.asarray(output)[...] = y

    return buffer_callback(callback, [*results])(*operands)
