"""A JAX function as one op, so that loopgrad's own ops and `from_jax` may stand inside a loop."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from loopgrad.compiler.ir.graphs import Op
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.autograd import apply
from loopgrad.interop.bridge.entry import INTERCEPTOR
from loopgrad.interop.kernels.kernel import CACHE_SIZE, Kernel

Handler = Callable[["JaxCall", Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True, eq=False, kw_only=True)
class JaxFunction(Op):
    """It takes the function's arrays, and gives those of its result."""

    function: Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False, kw_only=True)
class JaxCall(JaxFunction):
    """One that torch can run too."""

    kernel: Kernel


@functools.lru_cache(CACHE_SIZE)
def _op_of(kernel: Kernel) -> JaxCall:
    return JaxCall(
        name=kernel.label,
        run=lambda *xs: apply(kernel, xs),
        function=kernel.function,
        kernel=kernel,
    )


@contextlib.contextmanager
def intercepting_jax(handle: Handler) -> Iterator[None]:
    """Send each call over the bridge on this thread to `handle`. No mode sees what it does."""

    def intercept(call: Callable[..., Any]) -> Any:
        with (
            _intercepted_by(None),
            internals.outside_transforms(),
            internals.without_torch_function(),
        ):
            return call(lambda kernel, tensors: handle(_op_of(kernel), tensors))

    with _intercepted_by(intercept):
        yield


@contextlib.contextmanager
def _intercepted_by(intercept: Callable[..., Any] | None) -> Iterator[None]:
    before, INTERCEPTOR.intercept = INTERCEPTOR.intercept, intercept
    try:
        yield
    finally:
        INTERCEPTOR.intercept = before
