"""Python's own `max` and `min`. On traced floats they select, so that no branch depends on data.

Python would give one of the tensors itself, and not a copy. If a write could make that show, the
trace starts again with a real branch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

from loopgrad.compiler import arithmetic
from loopgrad.compiler.errors import Site
from loopgrad.compiler.frames import Restart
from loopgrad.compiler.lanes import Lanes, apply
from loopgrad.compiler.memory import Storage
from loopgrad.compiler.proxy import Proxy, TracedFloat, TracedScalar
from loopgrad.compiler.standins import like_proxy, proxies_in
from loopgrad.compiler.torch_calls import lift
from loopgrad.compiler.tracer import current
from loopgrad.interop.torch_internals import without_torch_function


def extreme(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    items = [] if kwargs else [lift(x) for x in (args[0] if len(args) == 1 else args)]
    if not items:
        return fn(*args, **kwargs) if kwargs else fn(items)
    return functools.reduce(functools.partial(_pick, fn), items)


def _pick(fn: Callable[..., Any], a: Any, b: Any) -> Any:
    traced, site = proxies_in((a, b)), current().site()
    if not traced:
        return apply(fn, a, b)
    if site in current().choices.branching or not _can_select(a, b):
        return fn(a, b)
    found = like_proxy(traced[0])
    with without_torch_function():
        beats = arithmetic.shaped(found, found.shape)
        beats = arithmetic.pointwise("greater" if fn is max else "less", beats, b, a)
        result = arithmetic.pointwise("choose", arithmetic.shaped(found, found.shape), beats, b, a)
    if not isinstance(result, TracedFloat | TracedScalar):
        _bind(result.region.storage, [x.region.storage for x in traced], site)
    return result


def _can_select(*pair: Any) -> bool:
    traced = [x for x in pair if isinstance(x, Proxy)]
    kinds = {x.kind if isinstance(x, Lanes) else type(x) for x in pair if not isinstance(x, Proxy)}
    outlines = {(type(x), x.region.shape, x.region.storage.dtype) for x in traced}
    if len(outlines) != 1 or not kinds <= {int, float}:
        return False
    ((_, shape, dtype),) = outlines
    return math.prod(shape) == 1 and dtype.is_floating_point


def _bind(result: Storage, sources: list[Storage], site: Site | None) -> None:
    choices = current().choices

    def branch() -> NoReturn:
        choices.branching.add(site)
        raise Restart

    result.watcher = lambda: branch() if result.writes or result.is_stale else None
    for source in sources:
        source.copies.append(result)
