"""The entry for `torch.compile`. Dynamo traces `call_in_graph`, and only runs the rest.

This module is imported on first use, since importing Dynamo takes a second or two.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from loopgrad.interop.bridge.arguments import from_numpy
from loopgrad.interop.dynamo_internals import comptime, is_exporting, nonstrict_trace, pinned_local
from loopgrad.interop.torch_internals import tree_leaves, tree_map

# A graph holds tensors, numbers and strings. Any other object is named by a string with this
# prefix, and kept for as long as a graph may name it.
_PREFIX = "\0loopgrad object "
_NONE = f"{_PREFIX}None"
_objects: dict[str, Any] = {_NONE: None}

# An older Dynamo guards on a function's code alone, and hands no object to a constant function.
_NEEDS_PINNING = torch.__version__ < "2.13"


def call_in_graph(
    entry: Callable[..., Any], fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """`entry(fn, args, kwargs)`, without a graph break."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    arguments = tree_map(lambda leaf: _encode(leaf, tensors), (args, kwargs))
    call = _call_in_export if is_exporting() else _call
    result = call(encode_object(entry), encode_object(fn), arguments)
    return tree_map(_restore, result, is_leaf=_is_stand_in)


def _encode(leaf: Any, tensors: list[Tensor]) -> Any:
    if isinstance(leaf, np.ndarray):
        return from_numpy(leaf, tensors)
    if leaf is None:
        return _NONE
    if isinstance(leaf, (Tensor, bool, int, float, str)):
        return leaf
    return encode_object(leaf)


def _is_stand_in(node: Any) -> bool:
    """Dynamo takes no None or string as a result, but it takes them in a dict's key."""
    keys = list(node) if isinstance(node, dict) else []
    return len(keys) == 1 and isinstance(keys[0], tuple) and keys[0][:1] == (_PREFIX,)


def _restore(node: Any) -> Any:
    return next(iter(node))[1] if _is_stand_in(node) else node


def encode_object(value: Any) -> str:
    # Dynamo guards on an object whose `id` is taken, so another object compiles another graph.
    name = f"{_PREFIX}{id(value)}"
    if _NEEDS_PINNING:
        comptime(_pin)
    else:
        _register(name, value)
    return name


def _pin(frame: Any) -> None:
    _register(pinned_local(frame, "name"), pinned_local(frame, "value"))


@torch.compiler.assume_constant_result
def _register(name: str, value: Any) -> bool:
    if any(isinstance(x, Tensor) for x in jax.tree.leaves(value)):
        raise TypeError(
            f"torch.compile cannot see the tensors inside a {type(value).__name__}. Pass them in "
            "a dict or a tuple, or register the class with torch.export.register_dataclass."
        )
    _objects[name] = value
    return True


def decode(leaf: Any) -> Any:
    return _objects.get(leaf, leaf) if isinstance(leaf, str) else leaf


@nonstrict_trace
def _call(entry: str, name: str, arguments: Any) -> Any:
    return _untraced(entry, name, arguments)


@torch.compiler.allow_in_graph
def _call_in_export(entry: str, name: str, arguments: Any) -> Any:
    """A strict export cannot hold the pytrees of `nonstrict_trace`."""
    return _untraced(entry, name, _thawed(arguments))


def _thawed(tree: Any) -> Any:
    """A graph's arguments come in frozen lists and dicts, which JAX takes for leaves."""
    if isinstance(tree, dict):
        return {key: _thawed(item) for key, item in tree.items()}
    if isinstance(tree, list):
        return [*map(_thawed, tree)]
    return tuple(map(_thawed, tree)) if type(tree) is tuple else tree


@torch.compiler.disable
def _untraced(entry: str, name: str, arguments: Any) -> Any:
    result = _objects[entry](_objects[name], *tree_map(decode, arguments))
    return tree_map(
        lambda leaf: {(_PREFIX, leaf): ()} if leaf is None or isinstance(leaf, str) else leaf,
        result,
    )
