"""Run a kernel over an axis in steps that fit a CPU's cache, or in chains that XLA fuses."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from loopgrad.ops.pieces.fusion import fence

# Below this many elements of working memory, a loop step costs more than its work.
_SMALLEST_STEP = 1 << 19

# A GPU wants few launches, so there a step holds values of up to this many bytes each.
CARD_STEP_BYTES = 1 << 28

# A longer chain of terms would run out of registers.
CHAIN = 16


def entries_per_step(work: int) -> int:
    """How many entries a loop takes at once, if one of them touches `work` elements."""
    return max(1, _SMALLEST_STEP // max(1, work))


def per_image(kernel: Callable[..., Array], *batches: Array, blocked: bool, work: int) -> Array:
    """Stack `kernel`'s result for each image. `work` is how many elements one image touches."""
    if not blocked:
        return jax.vmap(kernel)(*batches)
    return map_in_steps(jax.vmap(kernel), *batches, step=entries_per_step(work))


def map_in_steps(part: Callable[..., Array], *arrays: Array, step: int) -> Array:
    """Join what `part` makes of pieces of the arrays' first axis, of up to `step` entries."""
    size = arrays[0].shape[0]
    if not isinstance(size, int) or size <= step:  # A symbolic size gives no count of steps.
        return part(*arrays)
    steps = -(-size // step)
    step = -(-size // steps)

    def fill(i: Array, results: Array) -> Array:
        # The last piece moves back to fit. Fused into the update, `part` would run on one core.
        made = fence(part(*_piece(arrays, i * step, step)))
        return lax.dynamic_update_slice_in_dim(results, made, i * step, 0)

    return lax.fori_loop(0, steps, fill, jnp.zeros_like(part(*arrays)))


def update_in_steps(update: Callable[..., Array], state: Array, *arrays: Array, step: int) -> Array:
    """Apply `update(state, *pieces)` for pieces of the arrays' first axis, in order."""
    size = arrays[0].shape[0]
    if not isinstance(size, int) or size <= step:
        return update(state, *arrays)
    steps, rest = divmod(size, step)
    state = lax.fori_loop(0, steps, lambda i, x: update(x, *_piece(arrays, i * step, step)), state)
    return update(state, *(x[size - rest :] for x in arrays)) if rest else state


def sum_in_steps(total: Callable[..., Array], *arrays: Array, step: int) -> Array:
    """Add up `total` over pieces of the arrays' first axis, `step` entries at a time."""
    size = arrays[0].shape[0]
    if not isinstance(size, int) or size <= step:
        return total(*arrays)
    zeros = jnp.zeros_like(total(*_piece(arrays, 0, step)))
    return update_in_steps(lambda so_far, *xs: so_far + total(*xs), zeros, *arrays, step=step)


def sum_reduced(term: Callable[..., Array], *arrays: Array) -> Array:
    """Add up `term` over the arrays' first axis, with XLA's own reduction."""
    return jax.vmap(term)(*arrays).sum(0)


def sum_reduced_in_chains(term: Callable[..., Array], *arrays: Array) -> Array:
    """`sum_reduced`, of sums of neighbouring terms, which a GPU's thread adds in one go."""
    chains, rest = divmod(arrays[0].shape[0], CHAIN)
    if chains < 2 or rest:
        return sum_reduced(term, *arrays)
    links = [x.reshape(chains, CHAIN, *x.shape[1:]) for x in arrays]
    return sum_reduced(functools.partial(sum_unrolled, term), *links)


def sum_unrolled(term: Callable[..., Array], *arrays: Array, step: int = CHAIN) -> Array:
    """Add up `term` over the arrays' first axis, in chains of additions that make one pass each.

    XLA's own CPU reductions write their terms out first, and are several times slower.
    """

    def chain(*pieces: Array) -> Array:
        if pieces[0].shape[0] == 0:
            return sum_reduced(term, *pieces)
        return sum_of(map(term, *pieces))

    return sum_in_steps(chain, *arrays, step=step)


def _piece(arrays: Sequence[Array], first: Array | int, size: int) -> list[Array]:
    return [lax.dynamic_slice_in_dim(x, first, size, allow_negative_indices=False) for x in arrays]


def sum_of(terms: Iterable[Array]) -> Array:
    """`sum`, with no zero to start from."""
    return functools.reduce(jnp.add, terms)
