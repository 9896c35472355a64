"""Call a NumPy function on JAX arrays, through a host callback if they are traced."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from loopgrad.interop.foreign.black_box import BlackBox, UsersVjp, is_float
from loopgrad.interop.foreign.differences import Arrays


def call(fn: Callable[..., Any], vjp: UsersVjp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    box = BlackBox(fn, vjp, args, kwargs, lambda leaf: isinstance(leaf, Array))
    inputs = list(map(jnp.asarray, box.split.inputs(args, kwargs)))
    for name, x in zip(box.split.names, inputs, strict=True):
        if jnp.iscomplexobj(x):
            raise TypeError(f"`{name}` is {x.dtype}. Pass its real and imaginary parts.")
    return box.result(_differentiable(box)(*inputs))


def _differentiable(box: BlackBox) -> Callable[..., list[Array]]:
    @jax.custom_vjp
    def op(*inputs: Array) -> list[Array]:
        floats = [x.dtype for x in inputs if is_float(x)]

        def dtype_of(y: np.ndarray) -> np.dtype:
            return jnp.result_type(*floats) if floats and is_float(y) else jnp.result_type(y.dtype)

        def host(arrays: Arrays) -> list[np.ndarray]:
            return [_cast(y, dtype_of(y)) for y in box.forward(arrays)]

        return _on_host(box, host, inputs, lambda: _probe(box, host, inputs))

    def forward(*primals: Any) -> Any:
        inputs = [jnp.asarray(x.value) for x in primals]
        wanted = [p.perturbed and is_float(x) for p, x in zip(primals, inputs, strict=True)]
        box.check_wanted(inputs, wanted)
        outputs = op(*inputs)
        return outputs, (inputs, outputs, [() if needs else None for needs in wanted])

    def backward(residuals: Any, cotangents: Any) -> tuple[Array | None, ...]:
        inputs, outputs, flags = residuals
        wanted = [flag is not None for flag in flags]
        n, m = len(inputs), len(outputs)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in compress(inputs, wanted)]
        given = [
            jnp.zeros_like(y) if isinstance(g, SymbolicZero) or not is_float(y) else g
            for g, y in zip(cotangents, outputs, strict=True)
        ]

        def host(arrays: Arrays) -> list[np.ndarray]:
            gradients = box.backward(arrays[:n], arrays[n : n + m], arrays[n + m :], wanted)
            return [
                np.asarray(g, x.dtype)
                for g, x in zip(compress(gradients, wanted), shapes, strict=True)
            ]

        gradients = iter(_on_host(box, host, [*inputs, *outputs, *given], lambda: shapes))
        return tuple(next(gradients) if needs else None for needs in wanted)

    op.defvjp(forward, backward, symbolic_zeros=True)
    return op


def _on_host(
    box: BlackBox,
    host: Callable[[Arrays], Arrays],
    arrays: Sequence[Array],
    shapes: Callable[[], Any],
) -> list[Array]:
    if not any(isinstance(x, jax.core.Tracer) for x in arrays):  # Errors then keep their types.
        return list(map(jnp.asarray, host(list(map(_to_numpy, arrays)))))

    @jax.custom_jvp
    def callback(*traced: Array) -> list[Array]:
        def run(*values: Array) -> Arrays:
            return host(list(map(_to_numpy, values)))

        return jax.pure_callback(run, shapes(), *traced, vmap_method="sequential")

    @callback.defjvp
    def refuse(primals: Any, tangents: Any) -> NoReturn:
        raise RuntimeError(
            f"{box.name} gives first derivatives in reverse mode only, but this needs a second "
            "derivative. Write that part in JAX."
        )

    return callback(*arrays)


def _probe(box: BlackBox, host: Callable[[Arrays], Arrays], inputs: Sequence[Array]) -> Any:
    """The outputs' shapes, which a tracer needs before there are values: from a trial call."""
    rng = np.random.default_rng(0)
    trial = [rng.uniform(0.25, 0.75, x.shape).astype(x.dtype) for x in inputs]
    for x in trial:
        if is_float(x) and x.ndim > 1 and x.shape[-1] == x.shape[-2]:  # Solvers take this kind.
            x[...] = (x + x.swapaxes(-1, -2)) / (2 * x.shape[-1]) + np.eye(x.shape[-1])
    try:
        with np.errstate(all="ignore"):
            outputs = host(list(map(_to_numpy, trial)))
    except Exception as error:
        error.add_note(
            f"{box.name} was called on made-up values, to learn its result's shape under a JAX "
            "transform. Let it take those, or call it outside jit and vmap."
        )
        raise
    return [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in outputs]


def _to_numpy(x: Any) -> np.ndarray:
    return np.asarray(x, np.float32 if is_float(x) and x.dtype.itemsize < 4 else x.dtype)


def _cast(y: np.ndarray, dtype: np.dtype) -> np.ndarray:
    cast = y.astype(dtype)
    if not is_float(y) and (cast != y).any():
        raise OverflowError(f"A result does not fit JAX's {dtype}. Turn on jax_enable_x64.")
    return cast
