"""Run the user's function on proxies, and again until every choice of lanes and masks holds."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.elements.admission import caches, implicit
from loopgrad.compiler.elements.admission.catching import comes_from_tracing, site_of, unsupported
from loopgrad.compiler.elements.control import hooks
from loopgrad.compiler.elements.library import numpy_calls, torch_calls
from loopgrad.compiler.elements.tracing.choices import Choices
from loopgrad.compiler.elements.tracing.frames import Diverged, Restart, Unmasked
from loopgrad.compiler.elements.tracing.lifting import lift_jax_arrays
from loopgrad.compiler.elements.tracing.memory import Grad
from loopgrad.compiler.elements.tracing.proxy import Proxy
from loopgrad.compiler.elements.tracing.tracer import Libraries, Tracer
from loopgrad.compiler.errors import CompileError, Site, refusal, start_of
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.template import Template, make_template
from loopgrad.compiler.trees import Arguments

LIBRARIES = Libraries(torch_calls.run, numpy_calls.run)


class Trace(NamedTuple):
    """What the function did. The template holds its result and its changes to objects."""

    tracer: Tracer
    template: Template
    proxies: list[Proxy]
    error: Exception | None  # what the function raised, after those changes
    changed: dict[int, tuple[Any, ...] | None]  # as from `effects.keys_of`


def trace(
    fn: Callable[..., Any],
    call: Arguments,
    state: State,
    choices: Choices,
    through_numpy: bool,
    budget: Budget,
) -> Trace:
    """Trace one call, and add to `choices`. The caller's objects are left as they were."""
    while True:
        try:
            return _attempt(Tracer(state, choices, LIBRARIES, through_numpy, budget), fn, *call)
        except Diverged as diverged:
            assert diverged.site not in choices.refused
            choices.refused[diverged.site] = diverged.reason
        except Unmasked as unmasked:
            assert unmasked.site not in choices.branching
            choices.branching.add(unmasked.site)
        except Restart:
            pass


def _attempt(
    tracer: Tracer, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Trace:
    state, result, error = tracer.state, None, None
    before, start = effects.snapshot(state.objects), start_of(fn)
    try:
        with tracer, implicit.relayed(state, functools.partial(hooks.callee, tracer)):
            args, kwargs = lift_jax_arrays(tracer, (args, kwargs), start)
            with torch_calls.Intercept(tracer):
                result = hooks.callee(tracer, fn)(*args, **kwargs)
            _check_nothing_lingers(tracer, start)
    except Exception as raised:
        error = raised
    finally:
        torch.set_grad_enabled(tracer.heap.grad_enabled)
        changes = effects.undo(state.objects, before, tracer.writes.is_author)

    if tracer.limits.failure is not None and (tracer.limits.is_too_large or not tracer.nest.loops):
        raise tracer.limits.failure
    if (tracer.nest.as_lanes or tracer.nest.masked) and (
        error is not None or not tracer.nest.is_plain
    ):
        raise _blame(tracer, error)
    if isinstance(error, CompileError):
        raise error
    if error is not None and comes_from_tracing(error):
        cause, cure = unsupported(error)
        raise refusal(cause, site_of(error), cure) from error
    for array, copy, view, made in tracer.findings.shared:
        if view.storage.writes or array.tobytes() != copy.tobytes():
            raise refusal(
                "a NumPy array shares its memory with this tensor, and one of them is then changed",
                made,
                "Clone the tensor, or make the array in the function as floats with np.zeros.",
            )

    template, proxies = make_template((result, changes), state, start, Proxy)
    for proxy in proxies:
        proxy.region.storage.note_use()
        if proxy.region.detach is not None:
            tracer.heap.note_read(proxy.region.detach)
        if proxy.region.storage.bypassed and tracer.nest.masked:
            raise Unmasked(tracer.nest.last_masked())
    _check_leaves(tracer, proxies)
    return Trace(tracer, template, proxies, error, effects.keys_of(changes))


def _check_nothing_lingers(tracer: Tracer, start: Site) -> None:
    caches.check_unchanged(tracer)
    if torch.is_grad_enabled() != tracer.heap.grad_enabled:
        tracer.refuse("the function leaves torch's grad mode changed", "Use a `with`.", start)


def _check_leaves(tracer: Tracer, proxies: list[Proxy]) -> None:
    """One result has no gradient with respect to another, and a new leaf is there to get one."""
    live = {x.region.storage for x in proxies if x.region.grad is Grad.LIVE}
    for storage, site in tracer.findings.leaves.items():
        if storage in live and len(live) > 1:
            cause = "this new leaf outlives the call, but would get no gradient from the results"
            raise refusal(cause, site, "Make it outside the compiled function, and pass it in.")


def _blame(tracer: Tracer, error: Exception | None) -> Restart:
    """The branch or loop to run as Python does, so as to see whether Python raises this too."""
    if isinstance(error, NameError) and (name := re.search(r"'(\w+)'", str(error))):
        for site, unbound in reversed(tracer.nest.masked.items()):
            if name[1] in unbound:
                return Unmasked(site)
        for site, unbound in reversed(tracer.nest.as_lanes.items()):
            if name[1] in unbound:
                return Diverged(site, f"`{name[1]}` lives on after its iteration")
    if tracer.nest.masks or not tracer.nest.as_lanes:
        return Unmasked(
            tracer.nest.masks[-1].site if tracer.nest.masks else tracer.nest.last_masked()
        )
    site = tracer.nest.loops[-1].site if tracer.nest.loops else [*tracer.nest.as_lanes][-1]
    return Diverged(site, f"as lanes it raised {error!r}")
