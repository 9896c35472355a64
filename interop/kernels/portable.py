"""A kernel as text, by which it travels inside an exported program."""

import base64
import contextlib
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from loopgrad.interop.kernels.call import Call, Results, flatten
from loopgrad.interop.kernels.derivations import Derivation, Flags, spread
from loopgrad.interop.kernels.sketch import AnyKernel
from loopgrad.interop.settings import entered
from loopgrad.interop.specs import Flat, Spec, Specs, spec_of_result
from loopgrad.interop.torch_internals import is_dynamic, size_hint

_PLATFORMS = "cpu", "cuda"


def serialised(kernel: AnyKernel, passed: Flags) -> str:
    """A function of the `passed` inputs, with its VJP and for both platforms where JAX can."""
    specs = tuple(compress(kernel.inputs, passed))
    whole = _function(kernel.call, kernel.derivations, kernel.inputs)

    def fn(*arrays: Any) -> Sequence[Any]:
        pairs = zip(spread(arrays, passed), kernel.inputs, strict=True)
        return whole(*(_zeros(spec) if x is None else x for x, spec in pairs))

    def attempt(platforms: Sequence[str], orders: int) -> bytes:
        with entered(kernel.target, kernel.width):
            jitted = jax.jit(fn)
            return jax.export.export(jitted, platforms=platforms)(*_abstract(specs)).serialize(
                orders
            )

    own = ["cuda" if kernel.target.device.type == "cuda" else "cpu"]
    for platforms, orders in ((_PLATFORMS, 1), (own, 1)):
        with contextlib.suppress(Exception):
            return base64.b64encode(attempt(platforms, orders)).decode()
    return base64.b64encode(attempt(own, 0)).decode()


def restored(text: str, name: str, passed: Flags) -> Call:
    """The call that `serialised` has stored, with the inputs of its kernel."""
    exported = jax.export.deserialize(bytearray(base64.b64decode(text)))

    def fn(*arrays: Any) -> Any:
        return exported.call(*compress(arrays, passed))

    is_wide = any(x.dtype.itemsize >= 8 for x in (*exported.in_avals, *exported.out_avals))
    tree = jax.tree.structure(((0,) * len(passed), {}))
    return Call(fn, tree, (None,) * len(passed), is_wide, name)


def _function(call: Call, derivations: tuple[Derivation, ...], inputs: Specs) -> Flat:
    if not derivations:
        return flatten(call, inputs, Results())
    derivation = derivations[-1]
    parent = _function(call, derivations[:-1], derivation.parent_inputs(inputs)[0])

    def needed(*arrays: Any) -> list[Any]:
        outputs = parent(*arrays)
        return [*compress(outputs, derivation.needed(tuple(map(spec_of_result, outputs))))]

    return derivation.function(needed, None)


def _zeros(spec: Spec) -> Any:
    return jnp.zeros(tuple(map(size_hint, spec.shape)), spec.aval().dtype)


def _abstract(specs: Specs) -> list[Any]:
    """Each of torch's dynamic sizes becomes one of JAX's."""
    scope, names = jax.export.SymbolicScope(), dict[str, str]()

    def size(n: Any) -> Any:
        if not is_dynamic(n):
            return size_hint(n)
        name = names.setdefault(str(n), f"n{len(names)}")
        return jax.export.symbolic_shape(name, scope=scope)[0]

    return [Spec(tuple(map(size, shape)), dtype).aval() for shape, dtype in specs]
