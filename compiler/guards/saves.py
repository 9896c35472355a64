"""Find out whether a run has overwritten a tensor that it had saved, as a recurrence may."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from loopgrad.interop import torch_internals as internals


def autograd_nodes(results: Iterable[object], first_node: int = 0) -> set[Any]:
    """The nodes that a backward pass from the results would visit, from `first_node` on."""
    pending, seen = [x.grad_fn for x in results if isinstance(x, Tensor)], set()
    for node in pending:
        if node is not None and node not in seen and internals.node_number(node) >= first_node:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return seen


def backward_would_raise(results: Iterable[object], first_node: int = 0) -> bool:
    return any(map(internals.has_overwritten_saves, autograd_nodes(results, first_node)))
