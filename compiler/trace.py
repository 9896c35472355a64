"""Run the user's function on proxies, choosing which loops run as lanes."""

import pickle
import random
import re
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from loopgrad.compiler import effects, hooks
from loopgrad.compiler.errors import CompileError, Site, refusal
from loopgrad.compiler.frames import Diverged, Restart, Unmasked
from loopgrad.compiler.names import is_library
from loopgrad.compiler.proxy import Proxy, TracedTensor
from loopgrad.compiler.state import State
from loopgrad.compiler.template import Template, make_template
from loopgrad.compiler.torch_calls import Intercept
from loopgrad.compiler.tracer import Choices, Tracer


class Trace(NamedTuple):
    """What the function did. The template holds its result and its changes to objects."""

    tracer: Tracer
    template: Template
    proxies: list[Proxy]
    error: Exception | None  # what the function raised, after those changes


def trace(
    fn: Callable[..., Any], call: Any, state: State, choices: Choices, through_numpy: bool
) -> Trace:
    """Trace one call, and add to `choices`. The caller's objects are left as they were."""
    while True:
        try:
            return _attempt(Tracer(state, choices, through_numpy), fn, *call)
        except Diverged as diverged:
            assert diverged.site not in choices.refused
            choices.refused[diverged.site] = diverged.reason
        except Unmasked as unmasked:
            assert unmasked.site not in choices.branching
            choices.branching.add(unmasked.site)
        except Restart:
            pass


def _attempt(tracer: Tracer, fn: Callable[..., Any], args: Any, kwargs: Any) -> Trace:
    state, result, error = tracer.state, None, None
    before, draws = effects.snapshot(state.objects), _random_states()
    start = Site(getattr(fn, "__code__", _attempt.__code__), 0)
    try:
        with tracer:
            args, kwargs = _lift_jax_arrays(tracer, (args, kwargs), start)
            with Intercept():
                result = hooks.callee(fn)(*args, **kwargs)
    except Exception as raised:
        error = raised
    finally:
        changes = effects.undo(state.objects, before)

    if tracer.failure is not None and (tracer.is_too_large or not tracer.nest.loops):
        raise tracer.failure
    if (tracer.as_lanes or tracer.masked) and (error is not None or not tracer.nest.is_plain):
        raise _blame(tracer, error)
    if isinstance(error, CompileError):
        raise error
    if error is not None and _comes_from_tracing(error):
        cause = f"this use of a traced value is not supported ({error})"
        raise refusal(cause, _site_of(error), "See docs/compile.md for what is.") from error
    if _random_states() != draws:
        raise refusal(
            "the function draws random numbers", start, "Draw them outside, and pass them in."
        )
    for array, copy, view, made in tracer.shared:
        if view.storage.writes or array.tobytes() != copy.tobytes():
            raise refusal(
                "a NumPy array shares its memory with this tensor, and one of them is then changed",
                made,
                "Clone the tensor, or make the array in the function as floats with np.zeros.",
            )

    template, proxies = make_template((result, changes), state, start)
    for proxy in proxies:
        proxy.region.storage.note_use()
        if proxy.region.detach is not None:
            tracer.note_read(proxy.region.detach)
        if proxy.region.storage.bypassed and tracer.masked:
            raise Unmasked(tracer.last_masked())
    return Trace(tracer, template, proxies, error)


def _blame(tracer: Tracer, error: Exception | None) -> Restart:
    """The branch or loop to run as Python does, so as to see whether Python raises this too."""
    if isinstance(error, NameError) and (name := re.search(r"'(\w+)'", str(error))):
        for site, unbound in reversed(tracer.masked.items()):
            if name[1] in unbound:
                return Unmasked(site)
        for site, unbound in reversed(tracer.as_lanes.items()):
            if name[1] in unbound:
                return Diverged(site, f"`{name[1]}` lives on after its iteration")
    if tracer.nest.masks or not tracer.as_lanes:
        return Unmasked(tracer.nest.masks[-1].site if tracer.nest.masks else tracer.last_masked())
    site = tracer.nest.loops[-1].site if tracer.nest.loops else [*tracer.as_lanes][-1]
    return Diverged(site, f"as lanes it raised {error!r}")


def _lift_jax_arrays(tracer: Tracer, arguments: Any, start: Site) -> Any:
    """Replace the JAX arrays among the arguments, which no protocol would intercept."""
    state = tracer.state

    def lift(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        position = state.positions[id(leaf)]
        return tracer.proxies.setdefault(position, TracedTensor(tracer.input(position)))

    def lift_all(value: Any) -> Any:
        is_own = any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
        return jax.tree.map(lift, value) if is_own else value

    if not any(about.is_jax for about in state.described):
        return arguments
    args, kwargs = arguments
    lifted = [lift_all(x) for x in args], {name: lift_all(x) for name, x in kwargs.items()}
    for position, about in enumerate(state.described):
        if about.is_jax and position not in tracer.proxies:
            cause = f"`{state.paths[position]}` is a JAX array that is not an argument"
            raise refusal(cause, start, "Pass it as one, or inside a tuple, list or dict.")
    return lifted


def _random_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _comes_from_tracing(error: Exception) -> bool:
    """Whether this may have been raised only because a proxy did not pass for the real thing."""
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    deliberate = isinstance(error, IndexError | ValueError | RuntimeError | ArithmeticError)
    return "Traced" in str(error) or (modules[-1].startswith("loopgrad.") and not deliberate)


def _site_of(error: Exception) -> Site | None:
    site, entry = None, error.__traceback__
    while entry is not None:
        if not is_library(entry.tb_frame.f_globals.get("__name__")):
            site = Site(entry.tb_frame.f_code, entry.tb_lasti)
        entry = entry.tb_next
    return site
