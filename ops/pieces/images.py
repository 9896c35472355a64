"""Reshape a batch of images in ways that keep its batch axis, which may be sharded."""

import math

import jax
from jax import Array


def reshape(image: Array, *shape: int) -> Array:
    """Reshape one image. Plain `reshape` refuses when its batch is explicitly sharded."""
    sharding = jax.typeof(image).sharding
    if not sharding.mesh.explicit_axes:
        return image.reshape(shape)
    return image.reshape(shape, out_sharding=sharding.update(spec=jax.P()))


def reshape_images(x: Array, *shape: int) -> Array:
    """Reshape every image of a batch."""
    return jax.vmap(lambda image: reshape(image, *shape))(x)


def flat_planes(x: Array) -> Array:
    """(batch, channels, *spatial) to (batch, channels, pixels)."""
    return reshape_images(x, x.shape[1], math.prod(x.shape[2:]))
