"""From a scan to a kernel."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from loopgrad.ops.fused import complexes, cpu, cuda, expansions, runtime
from loopgrad.ops.fused.copies import coalesced, without_dead_stores
from loopgrad.ops.fused.lanes import with_lanes
from loopgrad.ops.fused.merging import merged
from loopgrad.ops.fused.nests import Declined, Program
from loopgrad.ops.fused.splitting import split
from loopgrad.ops.fused.translate import translate
from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.equations import Loop, aval


def program_of(loop: Loop) -> Program:
    """The analysis that both targets share."""
    body, arguments = translate(loop)
    body = split(without_dead_stores(coalesced(without_dead_stores(body))))
    body, lanes = with_lanes(body)
    return Program(without_dead_stores(merged(body)), arguments, lanes, loop.length)


@dataclass(frozen=True)
class Fused:
    """A function whose one scan has been made a kernel."""

    traced: ClosedJaxpr
    tree: Any
    kernel: cpu.Kernel | cuda.Kernel

    def __call__(self, steps: Array | None = None) -> Any:
        """Run it, or just the scan's first `steps` rows. A stack's other rows are then zero."""

        def bind(equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
            if equation.primitive.name != "scan":
                return equations.bind(equation, args)
            loop = Loop.of(equation)
            count = np.int32(loop.length) if steps is None else jnp.clip(steps, 0, loop.length)
            types = [jax.ShapeDtypeStruct(aval(y).shape, aval(y).dtype) for y in equation.outvars]
            results = self.kernel([jnp.asarray(count, np.int32), *args], types)
            if steps is None:
                return results
            for i, y in enumerate(results[loop.carries :], loop.carries):
                is_run = lax.broadcasted_iota(np.int32, y.shape, 0) < count
                results[i] = jnp.where(is_run, y, jnp.zeros_like(y))
            return results

        return jax.tree.unflatten(self.tree, equations.call(self.traced, (), bind))


def fuse(fn: Callable[[], Any], platform: str) -> Fused:
    """Plan the kernel for a function that calls `lax.scan` once. It may close over tracers.

    It raises `Declined` if the scan is to stay XLA's loop. Nothing is compiled until it is called.
    """
    if platform == "cpu" and runtime.is_supported():
        return _fuse(fn, cpu.kernel_for)
    if platform == "cuda" and _launches_work():
        return _fuse(fn, cuda.kernel_for)
    raise Declined(f"there are no kernels for this {platform}")


@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def _fuse(fn: Callable[[], Any], kernel_for: Callable[[Program], Any]) -> Fused:
    traced, results = jax.make_jaxpr(fn, return_shape=True)()
    expanded = _expanded(traced)
    if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in equations.types_in(expanded)):
        expanded = _expanded(jax.make_jaxpr(functools.partial(complexes.call, expanded))())
    scans = [equation for equation in expanded.eqns if equation.primitive.name == "scan"]
    if len(scans) != 1 or not scans[0].outvars:
        raise Declined("it is not one scan with results")
    if not isinstance(length := scans[0].params["length"], int) or not 0 < length < 2**31:
        raise Declined(f"it has {length} steps")
    return Fused(expanded, jax.tree.structure(results), kernel_for(program_of(Loop.of(scans[0]))))


def _expanded(traced: ClosedJaxpr) -> ClosedJaxpr:
    return equations.inlined(traced, expansions.bind)


@functools.cache
def _launches_work() -> bool:
    """XLA's call for PTX is internal to it, so a GPU that is there runs a small kernel first."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:  # The program is compiled for a GPU that is somewhere else.
        return True
    with ThreadPoolExecutor(1) as pool:  # A new thread is outside the caller's trace.
        return pool.submit(passes_trial, device).result()


def passes_trial(device: Any) -> bool:
    """Whether a GPU kernel with shared memory and barriers gives the right sums on this device."""

    def sums(rows: Array) -> Array:
        def step(total: Array, row: Array) -> tuple[Array, None]:
            return total[:, ::-1] + row, None

        return _fuse(lambda: lax.scan(step, rows[0], rows[1:])[0], cuda.kernel_for)()

    rows = np.arange(3 * 2 * 96, dtype=np.float32).reshape(3, 2, 96)
    try:
        got = np.asarray(jax.jit(sums)(jax.device_put(rows, device)))
    except jax.errors.JaxRuntimeError:
        return False
    return np.array_equal(got, rows[0] + rows[1, :, ::-1] + rows[2])
