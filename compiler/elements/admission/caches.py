"""Helpers under `functools.cache`. What they keep outlives the trace, so it must be plain data."""

import copy
import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from loopgrad.compiler.elements.tracing.lanes import singles
from loopgrad.compiler.elements.tracing.proxy import Proxy
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.guards import effects

_CURE = "Call it outside the compiled function, and pass its result in."


class CachedCall(NamedTuple):
    """One call of a cached helper. A plan is valid for as long as that gives the same answer."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    answer: bytes | None

    def holds(self) -> bool:
        return _as_data(self.fn(*self.args, **self.kwargs)) == self.answer


def look_up(
    tracer: Tracer, fn: Any, hooked: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a cached helper, once a traced run of its `hooked` body has shown that to be safe."""
    args, kwargs = singles((args, kwargs))
    values, unfit = (*args, *kwargs.values()), f"`{fn.__name__}` would keep a tensor in its cache"
    if any(id(x) in tracer.state.seen and not callable(x) for x in values):
        tracer.refuse(f"`{fn.__name__}` is cached by an object, which may have changed", _CURE)
    if _as_data(values) is None:
        tracer.refuse(unfit, _CURE)
    key = fn, values, *kwargs, *map(type, values)
    if key not in tracer.findings.lookups:
        before = effects.snapshot(tracer.state.objects)
        if _as_data(hooked(*args, **kwargs)) is None:
            tracer.refuse(unfit, _CURE)
        if effects.differences(tracer.state.objects, before, tracer.writes.is_author):
            tracer.refuse(f"`{fn.__name__}` is cached, and has a side effect", _CURE)
        with tracer.suspended():
            answer = fn(*args, **kwargs)
            lookup, lent = CachedCall(fn, args, kwargs, _as_data(answer)), copy.deepcopy(answer)
        tracer.findings.lookups[key] = lookup, lent, _as_data(lent), running_site()
    return tracer.findings.lookups[key][1]


def check_unchanged(tracer: Tracer) -> None:
    """The trace was lent copies, so a change to one would not reach the cache."""
    for lookup, lent, before, site in tracer.findings.lookups.values():
        if before is None or _as_data(lent) != before:
            cause = f"the function changes what `{lookup.fn.__name__}` has cached"
            tracer.refuse(cause, "Change a copy of it.", site)


class _DataPickler(pickle.Pickler):
    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, Proxy | Tensor):
            raise pickle.PicklingError
        return NotImplemented


def _as_data(value: Any) -> bytes | None:
    """Its pickle, unless it has none or holds a tensor or a traced value."""
    file = io.BytesIO()
    pickler = _DataPickler(file)
    pickler.fast = True  # or the bytes would depend on how many references each part has
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError):
        return None
    return file.getvalue()
