"""The three ways to derive one flat function from another: its VJP, its JVP and its vmap.

Each derivation gives the derived function, and its signature without tracing anything.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from loopgrad.interop.specs import Flat, Spec, Specs

Flags = tuple[bool, ...]


@dataclass(frozen=True)
class Vjp:
    """(*inputs, *cotangents of the `given` outputs) to the gradients of the `wanted` inputs."""

    wanted: Flags
    given: Flags
    suffix = ".vjp"

    def needed(self, outputs: Specs) -> Flags:
        # An unused output is dropped, not given a zero cotangent: zero times infinity is NaN.
        return self.given

    def signature(self, inputs: Specs, outputs: Specs, batch: Any) -> tuple[Specs, Specs]:
        return (*inputs, *compress(outputs, self.given)), tuple(compress(inputs, self.wanted))

    def parent_inputs(self, inputs: Specs) -> tuple[Specs, Any]:
        return inputs[: len(self.wanted)], None

    def function(self, parent: Flat, batch: int | None) -> Flat:
        def vjp(*args: Any) -> list[Any]:
            inputs, cotangents = args[: len(self.wanted)], args[len(self.wanted) :]
            chosen = compress(inputs, self.wanted)
            _, pull_back = jax.vjp(varying(parent, inputs, self.wanted), *chosen)
            # Torch's complex gradients are the conjugates of JAX's.
            return [_conj(g) for g in pull_back([_conj(c) for c in cotangents])]

        return vjp


@dataclass(frozen=True)
class Jvp:
    """(*inputs, *tangents of the `given` inputs) to the tangents of the differentiable outputs."""

    given: Flags
    suffix = ".jvp"

    def needed(self, outputs: Specs) -> Flags:
        return tuple(spec.differentiable for spec in outputs)

    def signature(self, inputs: Specs, outputs: Specs, batch: Any) -> tuple[Specs, Specs]:
        tangents = tuple(compress(outputs, self.needed(outputs)))
        return (*inputs, *compress(inputs, self.given)), tangents

    def parent_inputs(self, inputs: Specs) -> tuple[Specs, Any]:
        return inputs[: len(self.given)], None

    def function(self, parent: Flat, batch: int | None) -> Flat:
        def jvp(*args: Any) -> Any:
            inputs, tangents = args[: len(self.given)], args[len(self.given) :]
            chosen = tuple(compress(inputs, self.given))
            return jax.jvp(varying(parent, inputs, self.given), chosen, tangents)[1]

        return jvp


@dataclass(frozen=True)
class Vmap:
    """The function over a batch that lies on the inputs' `axes` and on every output's first."""

    axes: tuple[int | None, ...]
    suffix = ""

    def needed(self, outputs: Specs) -> Flags:
        return (True,) * len(outputs)

    def signature(self, inputs: Specs, outputs: Specs, batch: Any) -> tuple[Specs, Specs]:
        def batched(spec: Spec, axis: int | None) -> Spec:
            if axis is None:
                return spec
            return Spec((*spec.shape[:axis], batch, *spec.shape[axis:]), spec.dtype)

        return tuple(map(batched, inputs, self.axes)), tuple(batched(y, 0) for y in outputs)

    def parent_inputs(self, inputs: Specs) -> tuple[Specs, Any]:
        single, batch = [], None
        for (shape, dtype), axis in zip(inputs, self.axes, strict=True):
            if axis is not None:
                shape, batch = (*shape[:axis], *shape[axis + 1 :]), shape[axis]
            single.append(Spec(shape, dtype))
        return tuple(single), batch

    def function(self, parent: Flat, batch: int | None) -> Flat:
        return jax.vmap(parent, self.axes, axis_size=batch)


Derivation = Vjp | Jvp | Vmap


def spread(values: Sequence[Any], mask: Sequence[bool]) -> Sequence[Any]:
    """Put `values` where `mask` is true, and None elsewhere."""
    if False not in mask:
        return values
    rest = iter(values)
    return [next(rest) if chosen else None for chosen in mask]


def varying(fn: Flat, inputs: Sequence[Any], mask: Flags) -> Flat:
    """`fn` as a function of the masked inputs alone."""

    def partial(*chosen: Any) -> list[Any]:
        pairs = zip(inputs, spread(chosen, mask), strict=True)
        return list(fn(*(fixed if x is None else x for fixed, x in pairs)))

    return partial


def _conj(x: Any) -> Any:
    return jnp.conj(x) if jnp.iscomplexobj(x) else x
