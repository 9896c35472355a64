"""`foreign`: a NumPy function as a differentiable op, for torch and for JAX."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from loopgrad.interop.foreign import foreign_jax
from loopgrad.interop.foreign.black_box import UsersVjp
from loopgrad.interop.naming import name_of, pickled_name, public


@public
def foreign(fn: Callable[..., Any], vjp: UsersVjp) -> Callable[..., Any]:
    """Make a function of NumPy arrays take torch tensors or JAX arrays, and pass their gradients.

    `vjp(cotangent, *args, **kwargs)` returns a tuple with the gradient of each positional
    argument. With "numeric", central differences stand in for it.

    >>> op = foreign(np.cumsum, vjp=lambda g, x: (np.cumsum(g[::-1])[::-1],))
    >>> x = torch.ones(3, requires_grad=True)
    >>> op(x).sum().backward()
    >>> x.grad
    tensor([3., 2., 1.])
    """
    if not callable(fn):
        raise TypeError(f"`fn` is a {type(fn).__name__}. Pass the function, not its result.")
    if not callable(vjp) and not (isinstance(vjp, str) and vjp == "numeric"):
        raise ValueError(
            f'`vjp` is {vjp!r}. Pass a function `vjp(cotangent, *args)`, or "numeric".'
        )
    return _Foreign(fn, vjp)


class _Foreign:
    """A class, because a closure could not be pickled."""

    def __init__(self, fn: Callable[..., Any], vjp: UsersVjp) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._vjp = fn, vjp

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        leaves = jax.tree.leaves((args, kwargs))
        if torch is not None and any(isinstance(leaf, torch.Tensor) for leaf in leaves):
            from loopgrad.interop.foreign import foreign_torch

            return foreign_torch.call(self._fn, self._vjp, args, kwargs)
        if any(isinstance(leaf, jax.Array) for leaf in leaves):
            return foreign_jax.call(self._fn, self._vjp, args, kwargs)
        return self._fn(*args, **kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickled_name(self) or (foreign, (self._fn, self._vjp))

    def __repr__(self) -> str:
        return f"foreign({name_of(self._fn)})"
