"""Run a kernel that is written for one image over a batch, in steps that fit a CPU's cache."""

from collections.abc import Callable

import jax
from jax import Array, lax

# Below this many elements of working memory, a loop step costs more than its work.
_SMALLEST_STEP = 1 << 16


def images_per_step(work: int) -> int:
    """How many images a loop takes at once, if one of them touches `work` elements."""
    return max(1, _SMALLEST_STEP // max(1, work))


def per_image(kernel: Callable[..., Array], *batches: Array, blocked: bool, work: int) -> Array:
    """Stack `kernel`'s result for each image. `work` is how many elements one image touches."""
    if not blocked or work == 0 or batches[0].shape[0] == 0:
        return jax.vmap(kernel)(*batches)
    group = images_per_step(work)
    return lax.map(lambda images: kernel(*images), batches, batch_size=group if group > 1 else None)


def sum_in_steps(total: Callable[..., Array], *arrays: Array, step: int) -> Array:
    """Add up `total` over pieces of the arrays' first axis, `step` entries at a time."""
    steps, rest = divmod(arrays[0].shape[0], step)
    first = rest or step
    result = total(*(x[:first] for x in arrays))
    steps -= rest == 0
    if steps < 1:
        return result
    pieces = [x[first:].reshape(steps, step, *x.shape[1:]) for x in arrays]
    return lax.scan(lambda so_far, piece: (so_far + total(*piece), None), result, pieces)[0]
