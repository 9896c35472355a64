"""The entry for `torch.compile`. Dynamo traces `call_in_graph`, and only runs the rest.

This module is imported on first use, since importing Dynamo takes a second or two.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from loopgrad.interop.arguments import from_numpy
from loopgrad.interop.entry import call_with_tensors
from loopgrad.interop.torch_internals import nonstrict_trace, tree_leaves, tree_map

# A graph holds tensors, numbers and strings. Any other object is named by a string with this
# prefix, and kept for as long as a graph may name it.
_PREFIX = "\0loopgrad object "
_objects: dict[str, Any] = {}


def call_in_graph(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """As `call_with_tensors`, without a graph break."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    return _call(_name(fn), tree_map(lambda leaf: _encode(leaf, tensors), (args, kwargs)))


def _encode(leaf: Any, tensors: list[Tensor]) -> Any:
    if isinstance(leaf, np.ndarray):
        return from_numpy(leaf, tensors)
    if leaf is None or isinstance(leaf, (Tensor, bool, int, float, str)):
        return leaf
    return tuple(leaf) if isinstance(leaf, torch.Size) else _name(leaf)


def _name(value: Any) -> str:
    # Dynamo guards on an object whose `id` is taken, so another object compiles another graph.
    name = f"{_PREFIX}{id(value)}"
    _register(name, value)
    return name


@torch.compiler.assume_constant_result
def _register(name: str, value: Any) -> bool:
    if any(isinstance(x, Tensor) for x in jax.tree.leaves(value)):
        raise TypeError(
            f"torch.compile cannot see the tensors inside a {type(value).__name__}. Pass them in "
            "a dict or a tuple, or register the class with torch.export.register_dataclass."
        )
    _objects[name] = value
    return True


def _decode(leaf: Any) -> Any:
    if isinstance(leaf, torch.SymInt | torch.SymFloat):
        # A number is static, so the graph is guarded on its value.
        return int(leaf) if isinstance(leaf, torch.SymInt) else float(leaf)
    return _objects.get(leaf, leaf) if isinstance(leaf, str) else leaf


@nonstrict_trace
def _call(name: str, arguments: Any) -> Any:
    return _untraced(name, arguments)


@torch.compiler.disable
def _untraced(name: str, arguments: Any) -> Any:
    return call_with_tensors(_objects[name], *tree_map(_decode, arguments))
