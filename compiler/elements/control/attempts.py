"""Run the user's function on proxies, choosing which loops run as lanes."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import torch

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.elements.admission import caches, implicit
from loopgrad.compiler.elements.admission.catching import comes_from_tracing, site_of, unsupported
from loopgrad.compiler.elements.control import hooks
from loopgrad.compiler.elements.control.template import Template, make_template
from loopgrad.compiler.elements.library.torch_calls import Intercept
from loopgrad.compiler.elements.tracing.frames import Diverged, Restart, Unmasked
from loopgrad.compiler.elements.tracing.memory import Grad
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedTensor
from loopgrad.compiler.elements.tracing.tracer import Choices, Tracer
from loopgrad.compiler.errors import CompileError, Site, refusal, start_of
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.state import State


class Trace(NamedTuple):
    """What the function did. The template holds its result and its changes to objects."""

    tracer: Tracer
    template: Template
    proxies: list[Proxy]
    error: Exception | None  # what the function raised, after those changes
    changed: dict[
        int, tuple[Any, ...] | None
    ]  # objects by position, each with its keys if it has any


def trace(
    fn: Callable[..., Any],
    call: Any,
    state: State,
    choices: Choices,
    through_numpy: bool,
    budget: Budget,
) -> Trace:
    """Trace one call, and add to `choices`. The caller's objects are left as they were."""
    while True:
        try:
            return _attempt(Tracer(state, choices, through_numpy, budget), fn, *call)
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
    before, start = effects.snapshot(state.objects), start_of(fn)
    try:
        with tracer, implicit.relayed(state, hooks.callee):
            args, kwargs = _lift_jax_arrays(tracer, (args, kwargs), start)
            with Intercept():
                result = hooks.callee(fn)(*args, **kwargs)
            _check_nothing_lingers(tracer, start)
    except Exception as raised:
        error = raised
    finally:
        torch.set_grad_enabled(tracer.grad_enabled)
        changes = effects.undo(state.objects, before, tracer.is_author)

    if tracer.failure is not None and (tracer.is_too_large or not tracer.nest.loops):
        raise tracer.failure
    if (tracer.as_lanes or tracer.masked) and (error is not None or not tracer.nest.is_plain):
        raise _blame(tracer, error)
    if isinstance(error, CompileError):
        raise error
    if error is not None and comes_from_tracing(error):
        cause, cure = unsupported(error)
        raise refusal(cause, site_of(error), cure) from error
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
    _check_leaves(tracer, proxies)
    return Trace(tracer, template, proxies, error, {p: _keys(new) for p, new in changes})


def _keys(change: Any) -> tuple[Any, ...] | None:
    return tuple(change) if isinstance(change, dict) else None


def _check_nothing_lingers(tracer: Tracer, start: Site) -> None:
    caches.check_unchanged()
    if torch.is_grad_enabled() != tracer.grad_enabled:
        tracer.refuse("the function leaves torch's grad mode changed", "Use a `with`.", start)


def _check_leaves(tracer: Tracer, proxies: list[Proxy]) -> None:
    """One result has no gradient with respect to another, and a new leaf is there to get one."""
    live = {x.region.storage for x in proxies if x.region.grad is Grad.LIVE}
    for storage, site in tracer.leaves.items():
        if storage in live and len(live) > 1:
            cause = "this new leaf outlives the call, but would get no gradient from the results"
            raise refusal(cause, site, "Make it outside the compiled function, and pass it in.")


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

    if not state.has_jax_arrays:
        return arguments
    args, kwargs = arguments
    lifted = [lift_all(x) for x in args], {name: lift_all(x) for name, x in kwargs.items()}
    for position, about in enumerate(state.described):
        if about.is_jax and position not in tracer.proxies:
            cause = f"`{state.paths[position]}` is a JAX array that is not an argument"
            raise refusal(cause, start, "Pass it as one, or inside a tuple, list or dict.")
    return lifted
