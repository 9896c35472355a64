"""What memory a saved tensor holds, and whether dropping it could free any."""

from typing import Any

import torch
from torch import Tensor

from loopgrad.interop.torch_internals import base_of, sparse_parts


def span(tensor: Tensor) -> int:
    """How many elements of its storage lie between a tensor's first and its last."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def is_parameter(tensor: Tensor) -> bool:
    """Whether this is a parameter or another leaf with a gradient, or a view or cast of one."""
    base = base_of(tensor)
    if isinstance(base, torch.nn.Parameter):
        return True
    node = base.grad_fn
    if node is not None and node.name() == "ToCopyBackward0":
        return isinstance(getattr(node.next_functions[0][0], "variable", None), torch.nn.Parameter)
    return node is None and base.requires_grad


def bytes_of(packed: Any, seen: frozenset[int] = frozenset()) -> int:
    """The bytes of the tensors, arrays and byte strings in a value, its items and attributes."""
    if isinstance(packed, Tensor):
        return sum(part.nbytes for part in sparse_parts(packed))
    if isinstance(packed, bytes | bytearray):
        return len(packed)
    if isinstance(getattr(packed, "nbytes", None), int):
        return packed.nbytes
    if id(packed) in seen or callable(packed):
        return 0
    items = packed if isinstance(packed, list | tuple | dict) else getattr(packed, "__dict__", ())
    inner = seen | {id(packed)}
    return sum(bytes_of(x, inner) for x in (items.values() if isinstance(items, dict) else items))
