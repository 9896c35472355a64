"""Put other tensors in the places of those that a function holds, for the length of a call."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.state import Arrays, State
from loopgrad.interop.torch_internals import is_fake


@contextlib.contextmanager
def lent(state: State, substitutes: dict[int, Tensor]) -> Iterator[None]:
    """`substitutes` goes by the `id` of the tensor that each stands in for."""

    def swap(value: Any) -> Any:
        if type(value) is not tuple:
            return substitutes.get(id(value), value)
        items = tuple(map(swap, value))
        return items if any(map(operator.is_not, items, value)) else value

    with contextlib.ExitStack() as stack:
        for holder in state.objects if substitutes else ():
            old = None if isinstance(holder, np.ndarray | Arrays) else effects.contents(holder)
            if isinstance(old, dict):
                new: Any = {key: y for key, x in old.items() if (y := swap(x)) is not x}
                old = {key: old[key] for key in new}
            elif old is None or effects.are_same(old, new := [*map(swap, old)]):
                continue
            stack.callback(effects.apply, holder, old)
            effects.apply(holder, new)
        yield


def dressed(substitute: Tensor, original: Tensor) -> Tensor:
    """A new tensor that answers as the original does, to `getattr` and to `isinstance`."""
    if is_fake(original):
        return substitute
    vars(substitute).update(vars(original))
    if isinstance(original, torch.nn.Parameter) and type(substitute) is Tensor:
        substitute.__class__ = torch.nn.Parameter
    return substitute
