"""Find out whether a run has overwritten a tensor that it had saved, as a recurrence may."""

from collections.abc import Iterable

from torch import Tensor

from loopgrad.interop import torch_internals as internals


def backward_would_raise(results: Iterable[object], first_node: int = 0) -> bool:
    """It looks at the autograd nodes from `first_node` on."""
    nodes, seen = [x.grad_fn for x in results if isinstance(x, Tensor)], set()
    for node in nodes:
        if node is None or node in seen or internals.node_number(node) < first_node:
            continue
        if internals.has_overwritten_saves(node):
            return True
        seen.add(node)
        nodes += [parent for parent, _ in node.next_functions]
    return False
