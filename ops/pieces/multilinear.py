"""Linear and bilinear ops whose transposes are written by hand.

Pair an op with a cotangent and it is a scalar form, linear in each of its slots: for a
convolution, `sum(y * conv(x, w))` with slots `(x, w, y)`. The op and its transposes are that
form's gradients, each computed from the other slots. They are closed under differentiation, so
one kernel per slot gives forward mode, reverse mode and every higher order. `jax.custom_vjp`
would forbid forward mode, hence a primitive.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from loopgrad.ops.fused import linking, tasks
from loopgrad.ops.tracing.jax_internals import is_on_one_device, vary_alike


class Form(Protocol):
    """The kernels of one op. Hashable; its last slot is the op's result.

    It may list as `fusing_slots` those whose kernels take one element at a time.
    """

    @property
    def slots(self) -> int:
        """How many slots there are. Further operands are parameters, as in `Varying`."""

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        """Compute one slot from the other slots, in their order, and then the parameters.

        `blocked` asks for loops over cache-sized pieces. It is set on a single CPU device only:
        a GPU wants the whole batch, and a loop over a sharded axis would move data.
        """


class Native(Form, Protocol):
    """A form whose kernels for a CPU are loops of `fused.tasks`. `solve` then serves the rest."""

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        """As `solve`, for arrays that are not empty. `vmap` runs it `batch` times side by side."""


class Varying(Form, Protocol):
    """A form that also depends, in any smooth way, on floating-point parameters."""

    def vary(self, slot: int, others: Sequence[Array], which: int, tangent: Array) -> Array:
        """The change in `solve(slot, others)` when the parameter `others[which]` changes."""


def apply(form: Form, *others: Array, slot: int = -1) -> Array:
    """Compute a slot of the form, by default its last."""
    return _solve_p.bind(*vary_alike(*others), form=form, slot=slot % form.slots)


@dataclass(frozen=True)
class _Batched:
    """A form under `vmap`: each marked slot or parameter has a new leading axis."""

    form: Any
    marked: tuple[bool, ...]

    @property
    def slots(self) -> int:
        return self.form.slots

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        return self._map(lambda *xs: self.form.solve(slot, xs, blocked), slot, others)

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        marks = self.marked[:slot] + self.marked[slot + 1 :]
        batch *= len(others[marks.index(True)])
        return self._map(lambda *xs: _in_tasks(self.form, slot, xs, batch), slot, others)

    def vary(self, slot: int, others: Sequence[Array], which: int, tangent: Array) -> Array:
        def single(*xs: Array) -> Array:
            return self.form.vary(slot, xs[:-1], which, xs[-1])

        return self._map(single, slot, [*others, tangent], which)

    def _map(self, fn: Callable[..., Array], slot: int, xs: Sequence[Array], *like: int) -> Array:
        axes = [0 if marked else None for i, marked in enumerate(self.marked) if i != slot]
        result = jax.vmap(fn, [*axes, *(axes[i] for i in like)])(*xs)
        return result if self.marked[slot] else result.sum(0)


def _in_tasks(form: Any, slot: int, others: Sequence[Array], batch: int) -> Array:
    if hasattr(form, "solve_in_tasks"):
        return form.solve_in_tasks(slot, others, batch)
    return form.solve(slot, others, blocked=True)


def _whole(*others: Array, form: Form, slot: int) -> Array:
    return form.solve(slot, others, blocked=False)


@functools.partial(jax.jit, static_argnames=("form", "slot"))
def _eager(*others: Array, form: Form, slot: int) -> Array:
    return _solve_p.bind(*others, form=form, slot=slot)


def _impl(*others: Array, **params: Any) -> Array:
    with jax.disable_jit(False):
        return _eager(*others, **params)


def _abstract_eval(*avals: Any, **params: Any) -> Any:
    # Tracing the kernel also carries over the sharding that is part of a type.
    return jax.make_jaxpr(functools.partial(_whole, **params))(*avals).out_avals[0]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, form: Any, slot: int
) -> tuple[Array, Array]:
    terms = [
        apply(form, *primals[:i], tangent, *primals[i + 1 :], slot=slot)
        if i < form.slots - 1
        else form.vary(slot, primals, i, tangent)
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    ]
    return apply(form, *primals, slot=slot), functools.reduce(operator.add, terms)


def _transpose(cotangent: Any, *others: Any, form: Form, slot: int) -> list[Array | None]:
    gradients: list[Array | None] = [None] * len(others)
    if not isinstance(cotangent, ad.Zero):
        (unknown,) = (i for i, other in enumerate(others) if ad.is_undefined_primal(other))
        slots = [*others[:slot], cotangent, *others[slot:]]
        wanted = unknown + (unknown >= slot)
        del slots[wanted]
        gradients[unknown] = _solve_p.bind(*slots, form=form, slot=wanted)
    return gradients


def _batch(
    others: Sequence[Array], axes: Sequence[int | None], *, form: Form, slot: int
) -> tuple[Array, int]:
    moved = [
        x if axis is None else jax.numpy.moveaxis(x, axis, 0)
        for x, axis in zip(others, axes, strict=True)
    ]
    marked = [axis is not None for axis in axes]
    marked.insert(slot, True)
    return _solve_p.bind(*moved, form=_Batched(form, tuple(marked)), slot=slot), 0


def _lower_for_cpu(ctx: Any, *others: Any, form: Form, slot: int) -> Any:
    one_device = is_on_one_device(ctx)
    fixed_sizes = all(isinstance(size, int) for aval in ctx.avals_in for size in aval.shape)

    def kernel(*xs: Array) -> Array:
        blocked = one_device and fixed_sizes
        if blocked and linking.is_allowed(ctx) and tasks.takes([*ctx.avals_in, *ctx.avals_out]):
            return _in_tasks(form, slot, xs, 1)
        return form.solve(slot, xs, blocked)

    return mlir.lower_fun(kernel, multiple_results=False)(ctx, *others)


_solve_p = Primitive("loopgrad_multilinear")
_solve_p.def_impl(_impl)
_solve_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[_solve_p] = _jvp
ad.primitive_transposes[_solve_p] = _transpose
batching.primitive_batchers[_solve_p] = _batch
mlir.register_lowering(_solve_p, mlir.lower_fun(_whole, multiple_results=False))
mlir.register_lowering(_solve_p, _lower_for_cpu, platform="cpu")
