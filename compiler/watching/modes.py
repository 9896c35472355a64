"""The modes by which torch calls a front end.

Both turn the watch off while they work, which makes recording twice as quick.
"""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from loopgrad.compiler.watching.watch import LookingAway
from loopgrad.interop import torch_internals as internals


class FunctionMode(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with LookingAway():
            return self._handle(fn, args, kwargs or {})


class DispatchMode(internals.DispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with LookingAway(), internals.without_torch_function():
            return self._handle(fn, args, kwargs or {})
