"""Every private JAX name and calling convention that loopgrad uses, each with its reason."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax._src import compilation_cache, config, core, xla_bridge
from jax._src.lib import _jax, cuda_path
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import mlir, partial_eval

# The primitives that only call a jaxpr once derivatives have been taken, and where they hold it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}

# Inside `shard_map`, a primitive's operands must vary over the same mesh axes, or the gradient
# of a replicated one misses its sum over devices.
vary_alike = core.auto_insert_reshard

# Asking for devices would start the runtime that the fork check wants to know about.
runtime_has_started = xla_bridge.backends_are_initialized

# The only mode that keeps int64 arrays while new arrays default to float32.
explicit_x64_dtypes = config.explicit_x64_dtypes

# The persistent cache's settings as contexts, so that they hold for our compiles alone.
cache_enabled = config.enable_compilation_cache
cache_dir = config.compilation_cache_dir
cache_max_size = config.compilation_cache_max_size
cache_min_seconds = config.persistent_cache_min_compile_time_secs
cache_raises = config.raise_persistent_cache_errors
cache_for_xla = config.persistent_cache_enable_xla_caches

# Fails on an entry of that cache that was cut short.
decompress_entry = compilation_cache.decompress_executable

# Where JAX has found CUDA's compiler and its libraries, if anywhere.
cuda_folder: str | None = cuda_path

# The public DLPack functions spend ten times the hand-off's own time on finding a device and
# a stream for each array. We know both already.
capsule_to_array = _jax.dlpack_managed_tensor_to_buffer
array_to_capsule = _jax.buffer_to_dlpack_managed_tensor

# A capsule that is given back leaves its array in a queue, which only a later call would empty.
release_returned_arrays = _jax.collect_garbage


def scan_operands(equation: Any, args: Sequence[Any]) -> list[list[Any]]:
    """A scan's constants, first carries and stacks. JAX 0.11 changed how an equation says so."""
    if "ft_in" in equation.params:
        return [list(part) for part in equation.params["ft_in"].update(args).unpack()]
    start = equation.params["num_consts"]
    stop = start + equation.params["num_carry"]
    return [list(args[:start]), list(args[start:stop]), list(args[stop:])]


def called_jaxpr(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The function that an equation calls, if it does no more than that."""
    jaxpr = equation.params.get(_CALLS.get(equation.primitive.name, ""))
    return jaxpr if jaxpr is None or isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def pruned(traced: ClosedJaxpr, needed: Sequence[bool]) -> tuple[ClosedJaxpr, list[bool]]:
    """The function that gives the needed results alone, and which arguments it still takes."""
    jaxpr, kept, reads = partial_eval.dce_jaxpr_consts(traced.jaxpr, needed)
    return ClosedJaxpr(jaxpr, [*compress(traced.consts, kept)]), reads


def register_pruning(
    primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], tuple[list[bool], Any]]
) -> None:
    """`rule(needed, equation)` removes dead code. JAX 0.12 has a third argument between them."""
    partial_eval.dce_rules[primitive] = lambda needed, *rest: rule(needed, rest[-1])


def holds_any_jaxpr(primitive: Primitive) -> None:
    """Let a primitive's jaxpr keep JAX's high-level ("hijax") primitives until it is lowered.

    JAX would ask the primitive to expand them earlier. Its lowering rule does so by tracing.
    """
    primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]


def is_on_one_device(lowering_context: Any) -> bool:
    return getattr(lowering_context.module_context.axis_context, "num_devices", None) == 1


def is_by_device(lowering_context: Any) -> bool:
    """Whether each device runs what is lowered on its own arrays, as it does in `shard_map`."""
    axes = lowering_context.module_context.axis_context
    is_manual = hasattr(axes, "manual_axes") and axes.manual_axes >= {*axes.mesh.axis_names}
    return is_manual or is_on_one_device(lowering_context)


def traced_locally(fn: Callable[..., Any], *args: Any) -> ClosedJaxpr:
    """`jax.make_jaxpr`, without `shard_map`'s record of which values vary between devices.

    Under that, a scan whose carry starts as zeros would not trace. `varying_like` restores it.
    """
    with config._check_vma(False):
        return jax.make_jaxpr(fn)(*jax.tree.map(lambda x: _local(jax.typeof(x)), args))


def lower_locally(fn: Callable[..., Any], lowering_context: Any, *args: Any) -> Any:
    """`mlir.lower_fun`, likewise."""
    context = lowering_context.replace(avals_in=[*map(_local, lowering_context.avals_in)])
    with config._check_vma(False):
        return mlir.lower_fun(fn)(context, *args)


def varying_like(results: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """The types of results that vary between devices as their operands all do."""
    if not (operands and operands[0].mat.varying):
        return [*results]
    return [
        y.update(
            sharding=y.sharding.update(mesh=operands[0].sharding.mesh),
            manual_axis_type=operands[0].mat,
        )
        for y in results
    ]


def _local(aval: Any) -> Any:
    return aval.update(manual_axis_type=aval.mat.update(varying=frozenset()))


def is_exported(lowering_context: Any) -> bool:
    return lowering_context.module_context.lowering_parameters.for_export


def cached_bytes(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, kept beside XLA's executables and under the same settings."""
    cache = compilation_cache._get_cache(xla_bridge.get_backend()) if cache_enabled.value else None
    try:
        if cache is not None and (stored := cache.get(key)) is not None:
            return decompress_entry(stored)
    except Exception:
        if cache_raises.value:
            raise
    made = make()
    with contextlib.suppress(OSError):
        if cache is not None:
            cache.put(key, compilation_cache.compress_executable(made))
    return made


def default_branch(equation: JaxprEqn) -> ClosedJaxpr | None:
    """Of a `cond` that `lax.platform_dependent` has made, the form that serves any platform."""
    platforms = equation.params.get("branches_platforms") or ()
    return equation.params["branches"][platforms.index(None)] if None in platforms else None


def linear_solve(*args: Any, const_lengths: Any, jaxprs: Any) -> Any:
    """What `lax.custom_linear_solve` computes. Each function's constants come first."""
    start = const_lengths.matvec + const_lengths.vecmat
    constants, right = args[start : start + const_lengths.solve], args[sum(const_lengths) :]
    return jaxpr_as_fun(jaxprs.solve)(*constants, *right)


def launch_ptx(
    ptx: str, name: str, blocks: int, threads: int, operands: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """XLA's own call for a kernel in PTX, which takes its operands and then its results."""
    sizes = dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    sizes |= {"grid_x": blocks, "block_x": threads, "shared_mem_bytes": 0}
    attributes: dict[str, Any] = {key: np.int32(size) for key, size in sizes.items()}
    call = jax.ffi.ffi_call("__gpu$xla.gpu.ptx", results)
    return [*call(*operands, name=name, kernel_type="ptx", kernel_data=ptx, **attributes)]
