"""Write the primitives that a kernel has no rule for in terms of those that it has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from loopgrad.ops.fused.nests import Declined
from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.equations import Loop, aval
from loopgrad.ops.tracing.jax_internals import default_branch, linear_solve

_LARGEST_MATRIX = 8  # A solver is written out in full.
_LONGEST_SORTED = 32  # Every key is compared with every other.


def bind(equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
    """`equations.bind`, with the expansions applied at every depth."""
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return Loop.of(equation).scan(args, bind)
    if name == "cond" and (branch := default_branch(equation)) is not None:
        return equations.call(branch, args[1:], bind)
    if name not in EXPANSIONS or not all(aval(x).size for x in equation.invars):
        return equations.bind(equation, args)
    traced = jax.make_jaxpr(functools.partial(EXPANSIONS[name], **params))(*args)
    return equations.call(traced, args, bind)


def _same(*args: Array, **_: Any) -> Sequence[Array]:
    return args


def _reduce_precision(x: Array, exponent_bits: int, mantissa_bits: int) -> Array:
    about = jnp.finfo(x.dtype)
    if exponent_bits < about.nexp or mantissa_bits < about.nmant:
        raise Declined("it rounds to fewer bits than a dtype has")
    return x


def _position(extreme: Any, x: Array, axes: Sequence[int], index_dtype: np.dtype) -> Array:
    """Of the first best value, or the first NaN."""
    is_best = (x == extreme(x, axes, keepdims=True)) | (x != x)
    places = lax.broadcasted_iota(np.int32, x.shape, axes[0])
    return jnp.min(jnp.where(is_best, places, x.shape[axes[0]] - 1), axes).astype(index_dtype)


def _sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """Each key's place is the number of those that come before it. NaN comes last."""
    keys = jnp.moveaxis(arrays[0], dimension, -1)
    if num_keys > 1 or keys.shape[-1] > _LONGEST_SORTED or jnp.iscomplexobj(keys):
        raise Declined(f"it sorts {keys.shape[-1]} values at a time")
    a, b, places = keys[..., None, :], keys[..., None], jnp.arange(keys.shape[-1], dtype=np.int32)
    is_less, is_tie = (a < b) | ((a == a) & (b != b)), (a == b) | ((a != a) & (b != b))
    ranks = (is_less | (is_tie & (places < places[:, None]))).sum(-1, np.int32)
    order = jnp.where(ranks[..., None, :] == places[:, None], places, 0).sum(-1, np.int32)
    order = jnp.moveaxis(order, -1, dimension)
    return [jnp.take_along_axis(x, order, dimension, mode="clip") for x in arrays]


def _in_total_order(compare: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """As `searchsorted` compares: -0 comes before 0, and NaN beyond the infinity of its sign."""

    def rank(z: Array) -> Array:
        if not jnp.issubdtype(z.dtype, jnp.floating):
            return z
        z = z.astype(np.float32) if z.dtype.itemsize < 4 else z
        bits = lax.bitcast_convert_type(z, np.dtype(f"i{z.dtype.itemsize}"))
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    return compare(rank(x), rank(y))


def _order_of(a: Array) -> int:
    if a.shape[-1] != a.shape[-2] or a.shape[-1] > _LARGEST_MATRIX or jnp.iscomplexobj(a):
        raise Declined(f"it factors or solves matrices of {a.dtype}{[*a.shape[-2:]]}")
    return a.shape[-1]


def _lu(a: Array) -> tuple[Array, Array, Array]:
    """With partial pivoting. As in LAPACK, a pivot of zero leaves its column as it is."""
    n, batch = _order_of(a), a.shape[:-2]
    rows = [jnp.unstack(row, axis=-1) for row in jnp.unstack(a, axis=-2)]
    table = [[*row, jnp.full(batch, i, np.int32)] for i, row in enumerate(rows)]
    pivots = []
    for k in range(n):
        best, pivot = abs(table[k][k]), jnp.full(batch, k, np.int32)
        for i in range(k + 1, n):
            is_larger = abs(table[i][k]) > best
            best, pivot = (
                jnp.where(is_larger, abs(table[i][k]), best),
                jnp.where(is_larger, i, pivot),
            )
        pivots.append(pivot)
        for i in range(k + 1, n):
            pairs = [*zip(table[k], table[i], strict=True)]
            table[k] = [jnp.where(pivot == i, y, x) for x, y in pairs]
            table[i] = [jnp.where(pivot == i, x, y) for x, y in pairs]
        for row in table[k + 1 :]:
            row[k] = jnp.where(table[k][k] == 0, row[k], row[k] / table[k][k])
            row[k + 1 : n] = [row[j] - row[k] * table[k][j] for j in range(k + 1, n)]
    factors = jnp.stack([jnp.stack(row[:n], -1) for row in table], -2)
    return factors, jnp.stack(pivots, -1), jnp.stack([row[n] for row in table], -1)


def _cholesky(a: Array) -> Array:
    """All NaN for a matrix that is not positive definite, as JAX's is."""
    n, low = _order_of(a), dict[tuple[int, int], Array]()
    for i, j in zip(*map(np.ndarray.tolist, np.tril_indices(n)), strict=True):
        rest = a[..., i, j] - sum(low[i, k] * low[j, k] for k in range(j))
        low[i, j] = jnp.sqrt(rest) if i == j else rest / low[j, j]
    zero = jnp.zeros_like(low[0, 0])
    rows = [jnp.stack([low.get((i, j), zero) for j in range(n)], -1) for i in range(n)]
    return jnp.where((low[n - 1, n - 1] > 0)[..., None, None], jnp.stack(rows, -2), jnp.nan)


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Array:
    n, axis = _order_of(a), -2 if left_side else -1
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    rows, solved = jnp.unstack(b, axis=axis), dict[int, Array]()
    for i in range(n) if lower else reversed(range(n)):
        rest = functools.reduce(
            lax.sub, (a[..., i, j, None] * x for j, x in solved.items()), rows[i]
        )
        solved[i] = rest if unit_diagonal else rest / a[..., i, i, None]
    return jnp.stack([solved[i] for i in range(n)], axis)


# By primitive: a function of its operands and parameters. Our own primitives may add themselves.
EXPANSIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "stop_gradient", "optimization_barrier", "name"), _same),
    "reduce_precision": _reduce_precision,
    "argmax": functools.partial(_position, jnp.max),
    "argmin": functools.partial(_position, jnp.min),
    "lt_to": functools.partial(_in_total_order, lax.lt),
    "le_to": functools.partial(_in_total_order, lax.le),
    "sort": _sort,
    "lu": _lu,
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "custom_linear_solve": linear_solve,
    "loopgrad_multilinear": lambda *others, form, slot: form.solve(slot, others, blocked=False),
}
