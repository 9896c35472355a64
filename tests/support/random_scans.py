"""Scans with random bodies, made of everything that a kernel takes."""

import math
import random

import jax.numpy as jnp
import numpy as np
from jax import lax

SIZES = 1, 2, 3, 4, 5, 6, 17, 37


class Body:
    """It makes the same choices each time that it is traced."""

    def __init__(self, seed, values, time, depth=0):
        self.random, self.values, self.time, self.depth = (
            random.Random(seed),
            [*values],
            time,
            depth,
        )

    def pick(self, shape=None):
        x = self.random.choice(self.values[-4:] if self.random.random() < 0.6 else self.values)
        return x if shape is None else self.fitted(x, shape)

    def fitted(self, x, shape):
        if x.size == math.prod(shape):
            return x.reshape(shape)
        x = x[(None,) * (len(shape) - x.ndim)].mean(tuple(range(len(shape), x.ndim)))
        for dim, size in enumerate(shape):
            if x.shape[dim] > size:
                x = lax.slice_in_dim(x, 0, size, axis=dim)
            elif x.shape[dim] < size:
                x = x.mean(dim, keepdims=True)
        return jnp.broadcast_to(x, shape)

    def grow(self, count):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(count):
            x = self.pick()
            x = x if x.ndim else x[None]
            y = self.random.choice([*steps, self.step_arithmetic])(x, self.random.randrange(x.ndim))
            if 0 < y.size <= 3000 and y.ndim <= 4:
                self.values.append(y)

    def indices(self, shape, size):
        """Some are out of range, and some are repeated."""
        offsets = np.random.default_rng(self.random.randrange(99)).integers(0, 99, shape, np.int32)
        return (offsets + 3 * self.time) % (size + 3) - 1

    def step_arithmetic(self, x, axis):
        y = self.pick(x.shape)
        return self.random.choice([
            lambda: jnp.tanh(x + y), lambda: x * jnp.tanh(y), lambda: jnp.log1p(x * x) - y / 2,
            lambda: lax.logistic(x) / (1 + jnp.exp(-y * y)), lambda: jnp.sqrt(x * x + 1) - 1,
            lambda: jnp.where(self.indices(x.shape, 2) > 0, x, y), lambda: jnp.sin(x),
        ])()  # fmt: skip

    def step_reduce(self, x, axis):
        axes = (
            self.random.choice([axis, (0, axis), None]) if axis else self.random.choice([0, None])
        )
        return self.random.choice([jnp.mean, _smooth_max])(
            x, axes, keepdims=self.random.random() < 0.5
        )

    def step_product(self, x, axis):
        if self.random.random() < 0.5 and axis:
            y = self.pick((x.shape[0], self.random.choice(SIZES), x.shape[axis]))
            return lax.dot_general(x, y, (((axis,), (2,)), ((0,), (0,)))) / x.shape[axis]
        y = self.pick((x.shape[axis], self.random.choice(SIZES)))
        return jnp.tensordot(x, y, (axis, 0)) / x.shape[axis]

    def step_move(self, x, axis):
        order = self.random.sample(range(x.ndim), x.ndim)
        return self.random.choice([
            lambda: x.transpose(order), lambda: jnp.flip(x, axis), lambda: jnp.roll(x, 1, axis),
            lambda: lax.collapse(x, axis, min(x.ndim, axis + 2)), lambda: x.reshape(x.shape[::-1]),
            lambda: lax.slice_in_dim(x, x.shape[axis] // 3, None, 2, axis),
            lambda: jnp.unstack(x, axis=axis)[-1], lambda: jnp.array_split(x, min(2, len(x)))[0],
        ])()  # fmt: skip

    def step_join(self, x, axis):
        return self.random.choice([jnp.stack, jnp.concatenate])([x, self.pick(x.shape)], axis)

    def step_pad(self, x, axis):
        config = [(0, 0, 0)] * x.ndim
        config[axis] = (
            self.random.randint(-1, 2),
            self.random.randint(1, 9),
            self.random.randint(0, 1),
        )
        return lax.pad(x, jnp.array(self.random.choice([0, 0.5]), x.dtype), config)

    def step_running(self, x, axis):
        return lax.cumsum(x, axis, reverse=self.random.random() < 0.5) / x.shape[axis]

    def step_window(self, x, axis):
        size, start = self.random.randint(1, x.shape[axis]), self.indices((), x.shape[axis])
        part = lax.dynamic_slice_in_dim(x, start, size, axis)
        if self.random.random() < 0.3:
            return part
        return lax.dynamic_update_slice_in_dim(x, part * self.pick(part.shape), start + 1, axis)

    def step_gather(self, x, axis):
        if self.random.random() < 0.5:
            return jnp.take_along_axis(x, self.indices(x.shape, x.shape[axis]), axis, mode="clip")
        index = self.indices(self.random.choice([(), (3,)]), x.shape[axis])
        return jnp.take(x, index, axis, mode="fill", fill_value=0.25)

    def step_scatter(self, x, axis):
        is_one = self.random.random() < 0.5
        at = (*[slice(None)] * axis, self.indices(() if is_one else (4,), x.shape[axis]))
        update = self.pick(x[at].shape)
        return (
            x.at[at].set(update, mode="drop") if is_one else x.at[at].add(update / 4, mode="drop")
        )

    def step_scan(self, x, axis):
        if self.depth or x.shape[axis] > 6:
            return x
        seed, outer, rows = self.random.random(), self.pick(), jnp.moveaxis(x, axis, 0)

        def step(h, row):
            body = Body(seed, [outer, row, h], self.time, 1)
            body.grow(3)
            return jnp.tanh(body.pick(h.shape) + h), body.pick()

        results = lax.scan(step, self.pick(rows.shape[1:]), rows, reverse=seed < 0.5)
        self.values.append(results[0])
        return results[1]


def _smooth_max(x, axes, keepdims):
    top = lax.stop_gradient(x.max(axes, keepdims=True))
    y = top + jnp.log(jnp.exp(x - top).mean(axes, keepdims=True))
    return y if keepdims else y.mean(axes)


def random_scan(seed):
    """A function, and the shapes of its arguments."""
    choices = random.Random(seed)
    batch, length = choices.choice(SIZES), choices.randint(1, 6)
    shapes = [(batch, *choices.choices(SIZES[:-1], k=choices.randint(0, 2))) for _ in range(4)]
    shapes[1] = choices.choice([shapes[0], shapes[1], ()])

    def run(a, b, rows, weight):
        def step(carries, given):
            body = Body(seed, [weight, given[1], *carries], given[0])
            body.grow(2 + seed % 9)
            first = body.pick(a.shape) / 2 + body.fitted(body.values[-1], a.shape) / 2
            second = body.random.choice([jnp.zeros_like(b), carries[1]]) + body.pick(b.shape)
            return (first, second), (body.pick(), body.values[-1])

        return lax.scan(step, (a, b), (jnp.arange(length), rows), reverse=seed % 3 == 0)

    return run, [shapes[0], shapes[1], (length, *shapes[2]), shapes[3]]
