"""What must be arranged for the whole process before JAX's runtime starts."""

import importlib
import os

import wrapt

from loopgrad.ops.tracing.jax_internals import runtime_has_started

_forked_from_runtime = False


def prepare() -> None:
    """Leave the GPU's memory to torch, watch for forks, and tell torch of our operator."""
    wrapt.register_post_import_hook(_load_operators, "torch")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)


def is_forked() -> bool:
    return _forked_from_runtime


def check_not_forked() -> None:
    """Refuse to wait for XLA threads that a fork has left behind."""
    if _forked_from_runtime:
        raise RuntimeError(
            "This process was forked after JAX had started, so a loopgrad op would hang in it. "
            "Start it with 'spawn' instead: DataLoader(..., multiprocessing_context='spawn') "
            "or multiprocessing.get_context('spawn')."
        )


def _load_operators(torch: object) -> None:
    importlib.import_module("loopgrad.interop.operators")


def _note_fork() -> None:
    global _forked_from_runtime
    _forked_from_runtime = runtime_has_started()
