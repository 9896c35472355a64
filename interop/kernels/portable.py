"""A kernel's function as text, by which it travels inside an exported program."""

import base64
import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from loopgrad.interop.kernels.call import Call, Results, flatten
from loopgrad.interop.kernels.sketch import AnyKernel
from loopgrad.interop.settings import entered
from loopgrad.interop.specs import Spec, Specs
from loopgrad.interop.torch_internals import is_dynamic, size_hint

_PLATFORMS = "cpu", "cuda"


def serialised(kernel: AnyKernel) -> str:
    """With its VJP, and for both platforms, where JAX can do that."""
    if kernel.derivations:
        raise NotImplementedError("the graph takes its derivative")
    jitted = jax.jit(flatten(kernel.call, kernel.inputs, Results()))

    def attempt(platforms: Sequence[str], orders: int) -> str:
        with entered(kernel.target, kernel.width):
            exported = jax.export.export(jitted, platforms=platforms)(*_abstract(kernel.inputs))
            return base64.b64encode(exported.serialize(orders)).decode()

    own = ["cuda" if kernel.target.device.type == "cuda" else "cpu"]
    for platforms in (_PLATFORMS, own):
        with contextlib.suppress(Exception):
            return attempt(platforms, 1)
    return attempt(own, 0)


def restored(text: str, name: str) -> Call:
    """The call that `serialised` has stored."""
    exported = jax.export.deserialize(bytearray(base64.b64decode(text)))
    count, avals = len(exported.in_avals), (*exported.in_avals, *exported.out_avals)
    is_wide = any(x.dtype.itemsize >= 8 for x in avals)
    tree = jax.tree.structure(((0,) * count, {}))
    return Call(exported.call, tree, (None,) * count, is_wide, name)


def _abstract(specs: Specs) -> list[Any]:
    """Each of torch's dynamic sizes becomes one of JAX's."""
    scope, names = jax.export.SymbolicScope(), dict[str, str]()

    def size(n: Any) -> Any:
        if not is_dynamic(n):
            return size_hint(n)
        name = names.setdefault(str(n), f"n{len(names)}")
        return jax.export.symbolic_shape(name, scope=scope)[0]

    return [Spec(tuple(map(size, shape)), dtype).aval() for shape, dtype in specs]
