"""Say whether a program that is being lowered may hold native kernels."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from loopgrad.ops.tracing.jax_internals import is_exported

_is_allowed = ContextVar("takes_kernels", default=True)


def is_allowed(lowering_context: Any) -> bool:
    """A stored program must run without the code that links a kernel."""
    return _is_allowed.get() and not is_exported(lowering_context)


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """What is lowered in here keeps XLA's forms, as an export does."""
    token = _is_allowed.set(False)
    try:
        yield
    finally:
        _is_allowed.reset(token)
