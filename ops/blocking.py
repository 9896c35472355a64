"""Run a kernel that is written for one image over a batch, in steps that fit a CPU's cache."""

from collections.abc import Callable, Sequence

import jax
from jax import Array, lax

# Below this many elements of working memory, a loop step costs more than its work.
_SMALLEST_STEP = 1 << 18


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
    first, rest = _pieces(arrays, step)
    if rest is None:
        return total(*first)
    return lax.scan(lambda so_far, piece: (so_far + total(*piece), None), total(*first), rest)[0]


def map_in_steps(part: Callable[..., Array], *arrays: Array, step: int) -> Array:
    """Join what `part` makes of pieces of the arrays' first axis, `step` entries at a time."""
    first, rest = _pieces(arrays, step)
    if rest is None:
        return part(*first)
    later = lax.map(lambda xs: part(*xs), rest)
    return jax.numpy.concatenate([part(*first), lax.collapse(later, 0, 2)])


def _pieces(arrays: Sequence[Array], step: int) -> tuple[Sequence[Array], list[Array] | None]:
    """A first piece of up to `step` entries, and the stack of full pieces after it."""
    size = arrays[0].shape[0]
    if not isinstance(size, int) or size <= step:  # A symbolic size gives no count of steps.
        return arrays, None
    steps = (size - 1) // step
    first = size - steps * step
    return [x[:first] for x in arrays], [
        x[first:].reshape(steps, step, *x.shape[1:]) for x in arrays
    ]


def reshape(image: Array, *shape: int) -> Array:
    """Reshape one image. Plain `reshape` refuses when its batch is explicitly sharded."""
    sharding = jax.typeof(image).sharding
    if not sharding.mesh.explicit_axes:
        return image.reshape(shape)
    return image.reshape(shape, out_sharding=sharding.update(spec=jax.P()))


def reshape_images(x: Array, *shape: int) -> Array:
    """Reshape every image of a batch."""
    return jax.vmap(lambda image: reshape(image, *shape))(x)
