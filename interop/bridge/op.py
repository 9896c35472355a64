"""`from_jax`: a JAX function as a torch op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from loopgrad.interop.bridge.entry import call_with_tensors
from loopgrad.interop.bridge.graph_op import is_observed
from loopgrad.interop.naming import pickled_name, public
from loopgrad.interop.torch_internals import (
    in_forward_mode,
    in_func_transform,
    is_fake,
    is_func_wrapper,
    jit_is_tracing,
)


@public
def from_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make a pure JAX function take and return torch tensors, like a built-in op.

    It is jitted, and differentiable to any order in both modes. Arguments and results may be
    pytrees. Every leaf that is not an array is static: a new value compiles again. Called with
    JAX arrays, the op is `fn` itself.

    >>> op = from_jax(lambda x, power: jnp.sum(x**power))
    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> op(x, power=3).backward()
    >>> x.grad
    tensor([ 3., 12.])
    """
    if not callable(fn):
        raise TypeError(f"`fn` is a {type(fn).__name__}. Pass the JAX function, not its result.")
    return _Op(fn)


def call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`from_jax(fn)(*args, **kwargs)`."""
    if torch.compiler.is_dynamo_compiling():
        from loopgrad.interop.bridge.dynamo import call_in_graph

        return call_in_graph(call_with_tensors, fn, args, kwargs)
    return call_with_tensors(fn, args, kwargs)


class _Op:
    """A class, because a closure could not be pickled."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        try:
            hash(fn)
        except TypeError:  # Kernels are cached by their function.
            self._fn = functools.partial(fn)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call(self._fn, args, kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickled_name(self) or (from_jax, (self._fn,))

    def __repr__(self) -> str:
        return f"from_jax({self._fn!r})"


def is_transformed() -> bool:
    """Whether derivatives may be wanted of tensors that do not say `requires_grad`."""
    return in_func_transform() or in_forward_mode()


def is_concrete(tensor: torch.Tensor) -> bool:
    """Whether a tensor has memory of its own to read."""
    return not (tensor.is_meta or is_func_wrapper(tensor) or is_fake(tensor))


def is_untraced(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values can be read, with no tracer or transform in the way."""
    if torch.compiler.is_compiling() or jit_is_tracing():
        return False
    return not (tensor.is_meta or is_observed([tensor]) or in_func_transform())
