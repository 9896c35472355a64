"""Python's own `max` and `min`. On traced floats they select, so that no branch depends on data."""

import functools
import math
from collections.abc import Callable
from typing import Any

from loopgrad.compiler.elements.control.branches import can_select, select
from loopgrad.compiler.elements.operations import arithmetic
from loopgrad.compiler.elements.operations.standins import like_proxy, proxies_in
from loopgrad.compiler.elements.tracing.lanes import apply
from loopgrad.compiler.elements.tracing.lifting import lift
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.interop.torch_internals import without_torch_function


def extreme(tracer: Tracer, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    items = [] if kwargs else [lift(tracer, x) for x in (args[0] if len(args) == 1 else args)]
    if not items:
        return fn(*args, **kwargs) if kwargs else fn(items)
    return functools.reduce(functools.partial(_pick, tracer, fn), items)


def _pick(tracer: Tracer, fn: Callable[..., Any], a: Any, b: Any) -> Any:
    traced, site = proxies_in((a, b)), running_site()
    if not traced:
        return apply(fn, a, b)
    like = like_proxy(traced[0])
    is_one_float = math.prod(like.shape) == 1 and like.dtype.is_floating_point
    if site in tracer.choices.branching or not (is_one_float and can_select(a, b)):
        return fn(a, b)
    with without_torch_function():
        rule = "greater" if fn is max else "less"
        beats = arithmetic.pointwise(tracer, rule, arithmetic.shaped(like, like.shape), b, a)
        return select(tracer, beats, b, a, site)
