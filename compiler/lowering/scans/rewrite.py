"""Give each scan its final form: one kernel if it can be, and otherwise a loop of XLA's."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from loopgrad.compiler.lowering.scans.division import Division, Outside
from loopgrad.compiler.lowering.scans.history import History
from loopgrad.ops.fused import cuda
from loopgrad.ops.fused.nests import Declined
from loopgrad.ops.fused.scan import Fused, fuse
from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.equations import Loop, aval

# What a value costs that is held for all steps: some seconds, and its bytes at some rate.
_OUTSIDE_COSTS = {"cpu": (3e-5, 4e9), "cuda": (cuda.LAUNCH, 1e12)}
# Each of these changes nothing, if its result has the type of its operand.
_SAME_IF_ALIKE = frozenset((
    "reduce_sum", "reduce_and", "reduce_or", "broadcast_in_dim", "slice", "convert_element_type",
    "copy", "stop_gradient",
))  # fmt: skip
_WIDE = 8  # A matrix with this many columns fills a vector.


class Destination(NamedTuple):
    platform: str  # "cpu", "cuda", or any other name
    takes_kernels: bool


_INSIDE_A_SCAN = Destination("", False)


def bind(destination: Destination, equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
    """`equations.bind`, which rewrites a scan."""
    how = functools.partial(bind, destination)
    if equation.primitive.name == "loopgrad_scans":  # in a scan's body
        return equations.call(equation.params["jaxpr"], args, how)
    if equation.primitive.name != "scan" or equation.effects or not _has_fixed_sizes(equation):
        return equations.bind(equation, args)
    divisions = _divisions(_prepared(Loop.of(equation)))
    if not divisions[-1].has_loop:
        return divisions[-1].finish(args, divisions[-1].start(args, how), (([], []), []))
    options = _kernels(divisions, args, destination) if destination.takes_kernels else ()
    if best := min(options, key=lambda option: option[0], default=None):
        _, division, history, kernel = best
        return division.finish(args, history, kernel())
    is_launched = destination.platform not in ("cpu", "")  # Each op of a step is then costly.
    division = [x for x in divisions if is_launched or x.outside is not Outside.ALL][-1]
    history = division.start(args, how)
    return division.finish(args, history, division.scan(args, history, how)())


def _has_fixed_sizes(equation: JaxprEqn) -> bool:
    length = equation.params["length"]
    sizes = [n for x in equations.types_in(equation.params["jaxpr"]) for n in x.shape]
    sizes += [n for x in (*equation.invars, *equation.outvars) for n in aval(x).shape]
    return not any(map(jax.export.is_symbolic_dim, [length, *sizes])) and length > 0


def _divisions(loop: Loop) -> list[Division]:
    """Those that differ and that fit in memory, with the most in the loop first."""
    found = [Division(loop, Outside.NOTHING)]
    for outside in (Outside.PRODUCTS, Outside.ALL):
        division = Division(loop, outside)
        if division.fits and (division.held_bytes != found[-1].held_bytes or not division.has_loop):
            found.append(division)
    return found


def _kernels(
    divisions: Sequence[Division], args: Sequence[Array], destination: Destination
) -> Iterator[tuple[float, Division, History, Fused]]:
    """Each with a forecast of its seconds. What is not used is dead code, which XLA never sees."""
    (each, rate), has_one = _OUTSIDE_COSTS[destination.platform], False
    for division in divisions:
        if has_one and destination.platform == "cpu" and division.outside is Outside.ALL:
            return  # A CPU would rather keep a step's values in its cache.
        history = division.start(args, functools.partial(bind, destination))
        with contextlib.suppress(Declined):
            fused = fuse(division.scan(args, history, equations.bind), destination.platform)
            held, has_one = division.held_bytes, True
            seconds = fused.kernel.seconds + each * len(held) + sum(held) / rate
            yield seconds, division, history, fused


def _prepared(loop: Loop) -> Loop:
    """With no calls in its body, its inner scans divided, and its matrices laid out for reading."""
    flat = equations.inlined(loop.closed, _simplified)
    varying = equations.downstream(flat.eqns, flat.jaxpr.invars[loop.constants :])

    def laid_out(equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
        factors = equation.invars if equation.primitive is lax.dot_general_p else ()
        for side, x in enumerate(factors):
            if isinstance(x, Var) and x not in varying:
                equation, args = _with_sums_first(equation, [*args], side)
        return equations.bind(equation, args)

    has_products = any(equation.primitive is lax.dot_general_p for equation in flat.eqns)
    return loop._replace(closed=equations.inlined(flat, laid_out) if has_products else flat)


def _simplified(equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
    if equation.primitive.name in _SAME_IF_ALIKE and isinstance(args[0], Array):
        x, y = aval(equation.invars[0]), aval(equation.outvars[0])
        if (x.shape, x.dtype) == (y.shape, y.dtype):
            return args
    if (
        equation.primitive is lax.reduce_precision_p
    ):  # `jax.checkpoint` adds one that keeps all bits.
        kept, held = equation.params, jnp.finfo(aval(equation.invars[0]).dtype)
        if held.bits >= 32 and (kept["exponent_bits"], kept["mantissa_bits"]) == (
            held.nexp,
            held.nmant,
        ):
            return args
    return bind(_INSIDE_A_SCAN, equation, args)


def _with_sums_first(
    equation: JaxprEqn, args: list[Array], side: int
) -> tuple[JaxprEqn, list[Array]]:
    """Transpose a product's operand, so that its columns, and not its terms, lie side by side."""
    summed, batch = map(list, equation.params["dimension_numbers"])
    x = args[side]
    free = [dim for dim in range(x.ndim) if dim not in (*summed[side], *batch[side])]
    if not free or free[-1] == x.ndim - 1 or x.shape[free[-1]] < _WIDE:
        return equation, args
    order = [*batch[side], *summed[side], *free]
    args[side] = x.transpose(order)
    summed[side], batch[side] = (tuple(map(order.index, dims[side])) for dims in (summed, batch))
    numbers = {"dimension_numbers": (tuple(summed), tuple(batch))}
    return equation.replace(params=equation.params | numbers), args
