"""Call a JAX function with pytrees of tensors."""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from loopgrad.interop.bridge.arguments import (
    as_argument,
    check_arguments,
    common_device,
    from_numpy,
    is_jax_array,
)
from loopgrad.interop.bridge.autograd import apply
from loopgrad.interop.bridge.graph_op import is_observed
from loopgrad.interop.kernels.call import Call, Results, Static, specialise, static
from loopgrad.interop.kernels.kernel import CACHE_SIZE
from loopgrad.interop.kernels.sketch import AnyKernel
from loopgrad.interop.kernels.symbolic import specialise_dynamic
from loopgrad.interop.naming import name_of
from loopgrad.interop.runtime.process import check_not_forked
from loopgrad.interop.settings import matmul_precision, target_for
from loopgrad.interop.specs import Spec
from loopgrad.interop.torch_internals import jit_is_tracing

_describe = operator.attrgetter("shape", "dtype", "device", "layout")


class _Interceptor(threading.local):
    """While the compiler reads a loop, it gets each call, and makes it with its own `apply`."""

    intercept: Callable[[Callable[..., Any]], Any] | None = None


INTERCEPTOR = _Interceptor()


class _Irregular(Exception):
    """The tensors are not all dense and on one device."""


def call_with_tensors(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], name: str | None = None,
    apply: Callable[[AnyKernel, Sequence[Tensor]], Sequence[Tensor]] = apply,
) -> Any:  # fmt: skip
    """`fn(*args, **kwargs)` as one differentiable torch op. With no tensor it is just that call.

    A call that hits the cache only builds its key; the arguments are examined when that fails.
    """
    if INTERCEPTOR.intercept is not None:
        return INTERCEPTOR.intercept(functools.partial(call_with_tensors, fn, args, kwargs, name))
    leaves, tree = jax.tree_util.default_registry.flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not tensors:
        return fn(*args, **kwargs)
    if jit_is_tracing():
        raise RuntimeError(
            f"`{name or name_of(fn)}` runs in JAX, which torch.jit.trace cannot record. Write it "
            "in torch, or use torch.export.export."
        )
    others: tuple[Static | None, ...] = (None,) * len(leaves)
    if len(tensors) < len(leaves):
        if any(map(is_jax_array, leaves)):
            crossed = [as_argument(x, tensors) if is_jax_array(x) else x for x in leaves]
            args, kwargs = tree.unflatten(crossed)
            return call_with_tensors(fn, args, kwargs, name, apply)
        leaves = [from_numpy(x, tensors) if isinstance(x, np.ndarray) else x for x in leaves]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        others = tuple([None if isinstance(leaf, Tensor) else static(leaf) for leaf in leaves])
    try:
        call = (fn, tree, others, jax.enable_x64.value, name)
        described = tuple(map(_describe, tensors))
        if is_observed(tensors):
            kernel, results = _specialise(call, described, specialise_dynamic)
        else:
            kernel, results = _cached(call, described, tensors[0].is_cuda and matmul_precision())
    except _Irregular:
        check_arguments(fn, args, kwargs)
        device = common_device(tensors)
        moved = [leaf.to(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = tree.unflatten(moved)
        return call_with_tensors(fn, args, kwargs, name, apply)
    except Exception:
        check_arguments(fn, args, kwargs)
        raise
    return results.fill(apply(kernel, tensors) if kernel.outputs else ())


@functools.lru_cache(CACHE_SIZE)
def _cached(call: Any, described: Sequence[Any], precision: Any) -> tuple[AnyKernel, Results]:
    return _specialise(call, described, specialise)


def _specialise(
    call: Any, described: Sequence[Any], how: Callable[..., tuple[AnyKernel, Results]]
) -> tuple[AnyKernel, Results]:
    check_not_forked()
    shapes, dtypes, devices, layouts = zip(*described, strict=True)
    if len(set(devices)) > 1 or set(layouts) != {torch.strided}:
        raise _Irregular
    return how(Call(*call), tuple(map(Spec, shapes, dtypes)), target_for(devices[0]))
