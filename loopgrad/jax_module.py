"""`nn.JaxModule`: a pytree of arrays as a torch module."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from loopgrad.interop.bridge.arguments import from_jax_array, is_key
from loopgrad.interop.bridge.op import call
from loopgrad.interop.naming import name_of


class JaxModule(torch.nn.Module):
    """A JAX model as a layer, whose `forward(*args, **kwargs)` is `apply(model, *args, **kwargs)`.

    `model` is any pytree. Copies of its float arrays are the parameters, and of its other arrays
    the buffers. An array that `apply` replaces in the model, as a running mean, is updated here
    too, and is not trained. If `apply` has an argument named `training`, it gets the module's flag.

    >>> layer = JaxModule(lambda model, x: x @ model["head"]["w"], {"head": {"w": jnp.ones(3)}})
    >>> layer(torch.ones(3)).backward()
    >>> {name: x.grad for name, x in layer.named_parameters()}
    {'head.w': tensor([1., 1., 1.])}
    """

    __module__ = "loopgrad.nn"  # for pickles

    def __init__(self, apply: Callable[..., Any], model: Any) -> None:
        super().__init__()
        if not callable(apply):
            raise TypeError(
                f"`apply` is a {type(apply).__name__}. Pass a function `apply(model, *args)`, and "
                "then the model."
            )
        self._function = _Function(apply, model)
        self._paths: list[tuple[str, ...]] = []
        self._changing: tuple[int, ...] = ()  # the arrays that `apply` has been seen to replace
        holders: dict[tuple[Any, ...], tuple[torch.nn.Module, tuple[str, ...]]] = {(): (self, ())}
        arrays = [(path, x) for path, x in jax.tree.leaves_with_path(model) if _is_array(x)]
        if not arrays:
            raise ValueError(
                f"`model` is a {type(model).__name__} in which JAX finds no array. Pass a pytree "
                "of arrays, or use loopgrad.from_jax for a function without parameters."
            )
        for path, array in arrays:
            for end in range(1, len(path)):
                if path[:end] not in holders:
                    parent, names = holders[path[: end - 1]]
                    name = _free_name(parent, path[end - 1])
                    parent.add_module(name, torch.nn.Module())
                    holders[path[:end]] = getattr(parent, name), (*names, name)
            holder, names = holders[path[:-1]]
            name = _free_name(holder, path[-1] if path else "weight")
            tensor = from_jax_array(array) if isinstance(array, jax.Array) else torch.tensor(array)
            if tensor.is_floating_point() or tensor.is_complex():
                holder.register_parameter(name, torch.nn.Parameter(tensor))
            else:
                holder.register_buffer(name, tensor)
            self._paths.append((*names, name))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._function.takes_training:
            kwargs = {"training": self.training, **kwargs}
        tensors = self._tensors()
        # Backward may read the old values, as it does of a random stream's counter.
        given = [x.detach().clone() if i in self._changing else x for i, x in enumerate(tensors)]
        result, changes = call(self._function, (given, args, kwargs), {})
        if new := [i for i in changes if i not in self._changing]:
            self._changing += tuple(new)
            for i in new:
                tensors[i].requires_grad_(False)
            return self.forward(*args, **kwargs)
        for i, value in changes.items():
            tensors[i].copy_(value.detach())
        return result

    def to_jax(self) -> Any:
        """The model, with copies of the present parameters and buffers."""
        copies = (x.detach().clone(memory_format=torch.contiguous_format) for x in self._tensors())
        return self._function.model([jnp.from_dlpack(x) for x in copies])

    def extra_repr(self) -> str:
        return self._function.__name__

    def _tensors(self) -> list[Tensor]:
        tensors = []
        for path in self._paths:
            holder: Any = self
            for name in path:
                holder = getattr(holder, name)
            tensors.append(holder)
        return tensors


class _Function:
    """`apply`, on the model's arrays. It also gives those that have been replaced, by number."""

    def __init__(self, apply: Callable[..., Any], model: Any) -> None:
        leaves, self._tree = jax.tree.flatten(model)
        self._apply, self._others = apply, [None if _is_array(x) else x for x in leaves]
        arrays = filter(_is_array, leaves)
        self._streams = [jax.random.key_impl(x) if is_key(x) else None for x in arrays]
        self.takes_training = "training" in inspect.signature(apply).parameters
        self.__name__ = name_of(apply if isinstance(model, dict | list | tuple) else type(model))

    def __reduce__(self) -> tuple[Any, ...]:
        """A tree's structure may not survive a pickle, where the model's own classes do."""
        blanks = [jax.random.key_data(jax.random.key(0, impl=impl)) for impl in self._streams]
        return _Function, (self._apply, self.model(blanks))

    def __deepcopy__(self, memo: Any) -> "_Function":
        return self  # It never changes, and its copy would compile again.

    def __call__(self, arrays: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        model = self.model(arrays)
        before = [*filter(_is_array, jax.tree.leaves(model))]
        result = self._apply(model, *args, **kwargs)
        after = [*filter(_is_array, jax.tree.leaves(model))]
        if [x.shape for x in after] != [x.shape for x in before]:
            raise ValueError(
                f"`apply` has added, removed or resized an array of the {self.__name__}. Give the "
                "model all its arrays before it goes into a JaxModule."
            )
        changes = {i: y for i, (x, y) in enumerate(zip(before, after, strict=True)) if x is not y}
        return result, {i: jax.random.key_data(y) if is_key(y) else y for i, y in changes.items()}

    def model(self, arrays: Sequence[Any]) -> Any:
        pairs = zip(arrays, self._streams, strict=True)
        rest = (x if impl is None else jax.random.wrap_key_data(x, impl=impl) for x, impl in pairs)
        return jax.tree.unflatten(
            self._tree, [next(rest) if x is None else x for x in self._others]
        )


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _free_name(holder: torch.nn.Module, key: Any) -> str:
    """Torch takes no name with a dot, nor one that a module has already, such as `type`."""
    name = jax.tree_util.keystr((key,), simple=True).replace(".", "_") or "_"
    while hasattr(holder, name):
        name += "_"
    return name
