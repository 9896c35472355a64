"""A call whose source is not read: it is made once on stand-ins, and its ATen calls are taken."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from loopgrad.compiler.errors import OUTSIDE, Stopped
from loopgrad.compiler.trees import leaves
from loopgrad.compiler.vectorised.ir.statements import CPU, Unfit
from loopgrad.compiler.vectorised.library import containers
from loopgrad.compiler.vectorised.values import dispatch
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder, Restart
from loopgrad.compiler.vectorised.values.tensors import Traced
from loopgrad.compiler.watching.watch import Watch
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.naming import name_of

_SHORT = 16  # A loop of up to this length is unrolled, so that such a call can have its variable.


def record_call(b: Builder, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """It runs once for all iterations, so it may have no effect but on its tensors."""
    name, reach = name_of(fn), b.task.reach
    symbols = leaves(args, s.Symbol)
    is_on_host = bool(symbols) and s.fits_table(symbols) and not leaves((args, kwargs), Traced)
    for x in leaves((getattr(fn, "__self__", None), args, kwargs), object):
        if not (is_on_host and any(x is symbol for symbol in symbols)):
            _check_argument(b, name, x)
    if b.has_changed_objects:  # They may hold stand-ins, which real code would take for objects.
        raise Unfit(f"it calls `{name}` after it has changed an object", OUTSIDE)
    watch, before, known = Watch(b.sandbox), b.sandbox.look(), reach.size

    def watched(*args: Any, **kwargs: Any) -> Any:
        given = [*map(id, leaves((args, kwargs), object))]
        with internals.intercepting_functions(_refuse_function):
            result = watch.run(fn, *args, **kwargs)
        if given != [*map(id, leaves((args, kwargs), object))]:
            raise Unfit(f"`{name}` changes a list or a dict that it is given", OUTSIDE)
        return result

    def for_case(*parts: Any) -> Any:
        result = dispatch.run_users(b, watched, containers.filled(args, parts), kwargs, CPU)
        if not containers.is_plain(result):
            _check_argument(b, name, symbols[0])
        return result

    devices = (x.device for x in leaves((args, kwargs), Traced) if x.device.type != "cpu")
    try:
        device = next(devices, torch.get_default_device())
        result = (
            s.on_host(b, for_case, symbols)
            if is_on_host
            else dispatch.run_users(b, watched, args, kwargs, device)
        )
    except Stopped as stopped:
        raise Unfit.of(stopped.error) from None
    except Exception as error:
        if reach.size != known:  # It may have met a tensor that the guards had not found yet.
            raise Restart from None
        if isinstance(error, Unfit | torch.OutOfMemoryError):
            raise
        raise Unfit(f"`{name}` raises {error!r}, when it is tried on tensors of zeros") from None
    if watch.failure is not None:
        raise Unfit.of(watch.failure.error)
    if reach.size != known or not watch.is_settled:
        raise Restart
    if b.sandbox.has_changed(before) or b.sandbox.has_drawn():
        raise Unfit(f"`{name}` changes an object, or draws from NumPy's stream", OUTSIDE)
    b.probes |= watch.all_probes()
    return result


def _check_argument(b: Builder, name: str, x: Any) -> None:
    if isinstance(x, s.Symbol):
        b.prefer_unrolled(s.axes_of([x]), _SHORT)
        raise Unfit(f"`{name}` gets a number that changes in the loop", "Pass that as a tensor.")
    if isinstance(x, Traced):
        if x.kind is not Tensor or x.is_ragged or x.is_loose:
            raise Unfit(f"`{name}` gets a NumPy array, or a tensor whose shape depends on data")
    elif id(x) not in b.state.seen and (id(x) in b.owned or not _is_inert(x)):
        raise Unfit(f"`{name}` gets a {type(x).__name__} that the loop has made")


def _is_inert(x: Any) -> bool:
    return containers.is_plain(x) or callable(x)


def _refuse_function(kind: type, *_: Any) -> NoReturn:
    raise Unfit(f"it uses `{kind.__name__}`, which is a custom autograd.Function", OUTSIDE)
