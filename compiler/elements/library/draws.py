"""Catch a library function that draws random numbers, though nothing in its name says so."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.trees import leaves

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState)


def refuse_draw(tracer: Tracer, name: str) -> NoReturn:
    tracer.refuse(
        f"`{name}` is random, and a compiled call would repeat its first draw",
        "Draw the numbers outside the compiled function, and pass them in.",
    )


@contextlib.contextmanager
def without_draws(
    tracer: Tracer, name: str, arguments: Any, in_numpy: bool = False
) -> Iterator[None]:
    """Watch torch's stream or NumPy's, and put it back, since the plain function will draw too.

    Only this one call is watched, so that other threads' draws are left alone.
    """
    if leaves(arguments, _GENERATORS):
        refuse_draw(tracer, name)
    before: Any = np.random.get_state() if in_numpy else torch.get_rng_state()
    yield
    if in_numpy and not all(map(np.array_equal, before, np.random.get_state())):
        np.random.set_state(before)
        refuse_draw(tracer, name)
    if not in_numpy and not before.equal(torch.get_rng_state()):
        torch.set_rng_state(before)
        refuse_draw(tracer, name)
