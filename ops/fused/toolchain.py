"""Compile LLVM's text to machine code or to PTX, through JAX's cache on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import jax
import llvmlite.binding as llvm

from loopgrad.ops.tracing.jax_internals import cached_bytes, cuda_folder

# A driver compiles PTX for its own GPU, and refuses a version that is newer than itself.
_CUDA_TRIPLE, _OLDEST_GPU, _PTX_VERSION = "nvptx64-nvidia-cuda", "sm_70", "+ptx70"
_RECENT = 16


@functools.cache
def _host() -> tuple[str, str, str]:
    """This machine's triple, processor and features."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _has(feature: str) -> bool:
    return f"+{feature}" in _host()[2].split(",")


def architecture() -> str:
    return _host()[0].partition("-")[0].replace("arm64", "aarch64")


def vectors() -> tuple[int, int]:
    """The bytes of a vector register, and how many there are."""
    if _has("avx512f"):
        return 64, 32
    return (32, 16) if _has("avx2") else (16, 32 if architecture() == "aarch64" else 16)


def has_halves() -> bool:
    return _has("f16c") or architecture() == "aarch64"


def libdevice() -> Path | None:
    """CUDA's mathematics library, where XLA would find it."""
    path = Path(cuda_folder or "", "nvvm", "libdevice", "libdevice.10.bc")
    return path if cuda_folder and path.is_file() else None


def host_machine(level: int = 2) -> llvm.TargetMachine:
    triple, processor, features = _host()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(processor, features, level, "pic", "small", jit=True)


def new_linker() -> llvm.LLJIT:
    """It uses JITLink. LLVM's older linker may put code and its constants too far apart."""
    return llvm.create_lljit_compiler(host_machine(), use_jit_link=True)


def for_host(text: str) -> bytes:
    """An object file."""
    return _compiled(_object, text, 0 if jax.config.read("jax_disable_most_optimizations") else 2)


def for_cuda(text: str) -> bytes:
    """PTX."""
    return _compiled(_ptx, text, 3)


@functools.lru_cache(_RECENT)
def _compiled(build: Callable[[str, int], bytes], text: str, level: int) -> bytes:
    """The key covers this file, since that says how the text is compiled."""
    key = hashlib.sha256(Path(__file__).read_bytes())
    key.update(repr((llvm.llvm_version_info, _host(), level, text)).encode())
    return cached_bytes(f"loopgrad_llvm-{key.hexdigest()}", lambda: build(text, level))


def _optimised(
    module: llvm.ModuleRef, machine: llvm.TargetMachine, level: int, unrolls: bool
) -> None:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(level)
    options.loop_unrolling = unrolls
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


def _object(text: str, level: int) -> bytes:
    machine, module = host_machine(max(1, level)), llvm.parse_assembly(text, llvm.create_context())
    _optimised(module, machine, level, unrolls=False)
    return machine.emit_object(module)


def _ptx(text: str, level: int) -> bytes:
    _host()
    target, context = llvm.Target.from_triple(_CUDA_TRIPLE), llvm.create_context()
    machine = target.create_target_machine(_OLDEST_GPU, _PTX_VERSION, level, codemodel="default")
    module = llvm.parse_assembly(text, context)
    if "__nv_" in text and (path := libdevice()) is not None:
        own = {x.name for x in module.functions if not x.is_declaration}
        library = llvm.parse_bitcode(path.read_bytes(), context)
        module.triple, module.data_layout = library.triple, library.data_layout
        module.link_in(library)
        for function in module.functions:
            if not function.is_declaration and function.name not in own:
                function.linkage = "internal"
    _optimised(module, machine, level, unrolls=True)
    return machine.emit_assembly(module).encode()
