"""The modes by which torch calls a front end.

Both turn the watch off while they work, which makes recording twice as quick.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from loopgrad.interop import torch_internals as internals


class FunctionMode(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            return self._handle(fn, args, kwargs or {})
        finally:
            sys.setprofile(profile)


class DispatchMode(internals.DispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            with internals.without_torch_function():
                return self._handle(fn, args, kwargs or {})
        finally:
            sys.setprofile(profile)
