"""Keep XLA from reusing an output that queued torch kernels still read.

When torch drops a tensor, kernels that read it may not have run yet. Torch's own allocator
relies on stream order for that, but XLA's allocates on another stream. So a dropped output is
held until the stream that received it has caught up.
"""

import collections
import weakref
from typing import Any

from torch import Tensor

# Appended to by finalizers, which may interrupt any thread at any point, so there is no lock.
_dropped: collections.deque[tuple[Any, Any]] = collections.deque()


def lend(array: Any, tensor: Tensor, stream: Any) -> Tensor:
    """Keep `array` alive until `tensor`'s memory is dropped and `stream` has passed that point."""
    finalizer = weakref.finalize(tensor.untyped_storage(), _hold, array, stream)
    finalizer.atexit = False
    return tensor


def release_finished() -> None:
    """Give XLA back the outputs that no queued kernel can read any more."""
    for _ in range(len(_dropped)):
        try:
            event, array = _dropped.popleft()
        except IndexError:  # Another thread took it.
            return
        if not event.query():
            _dropped.append((event, array))


def _hold(array: Any, stream: Any) -> None:
    _dropped.append((stream.record_event(), array))
