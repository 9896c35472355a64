"""Run an op on tensors as its kernel, or in its plain form."""

import collections
import functools
import logging
import math
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch import Tensor

from loopgrad import plain, stopwatch
from loopgrad.compiler.modes import Mode, current_mode
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.arguments import check_arguments, common_device, is_regular
from loopgrad.interop.bridge.entry import call_with_tensors
from loopgrad.interop.bridge.graph_op import is_observed
from loopgrad.interop.bridge.op import is_transformed
from loopgrad.interop.kernels.kernel import CACHE_SIZE
from loopgrad.interop.runtime.devices import jax_device
from loopgrad.interop.runtime.process import is_forked
from loopgrad.interop.saved.tolerance import keep_exact
from loopgrad.plain.costs import held_values, is_quicker

Op = Callable[..., Any]  # as its kernel
Arguments = dict[str, Any]

_AT_ONCE = 2  # An op's further signatures wait until their plain runs have paid for a compile.
_SECONDS_BEFORE_TIMING = 0.02  # of launches. Timing a signature on a GPU takes a few steps.
_MOST_SIGNATURES = 4096
# Each has a kernel for backward too, and all should stay in the bridge's caches.
_MOST_COMPILED = CACHE_SIZE // 2
_FEWEST_BYTES_WEIGHED, _SHARE_OF_FREE_MEMORY = 1 << 26, 1 / 8
_COORDINATES = frozenset(
    ("grid", "flow", "offset", "coordinates", "locations", "samples", "points")
)
_JAX_DEVICES = ("cpu", "cuda", "meta")


@dataclass
class _Price:
    """What one op's compiles have cost, in seconds of a first call."""

    count: int = 0
    seconds: float = 0


@dataclass(eq=False)
class _CallStats:
    """The calls that have one signature."""

    spent: float = 0  # seconds, on plain runs
    plain_step: float | None = None  # seconds, once that has been timed on a GPU
    is_slower: bool = False  # Its kernel has lost to that.
    was_checkpointed_plain: bool | None = None  # in the latest checkpoint
    checkpoints: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # yet to run again


_prices: collections.defaultdict[Op, _Price] = collections.defaultdict(_Price)
_compiled: collections.OrderedDict[_CallStats, None] = collections.OrderedDict()  # the latest last


@functools.lru_cache(_MOST_SIGNATURES)
def _stats_of(signature: Hashable) -> _CallStats:
    return _CallStats()


def call(op: Op, arguments: Arguments) -> Tensor:
    """The arguments are tensors, and settings as Python values."""
    if torch.compiler.is_dynamo_compiling():
        from loopgrad.interop.bridge.dynamo import call_in_graph

        return call_in_graph(_call, op, (), arguments)
    return _call(op, (), arguments)


def _call(op: Op, _: Sequence[Any], arguments: Arguments) -> Tensor:
    tensors, mode = [x for x in arguments.values() if isinstance(x, Tensor)], current_mode()
    if is_in_graph := is_observed(tensors):
        arguments = {name: _fixed(x) for name, x in arguments.items()}
    if internals.is_leaving_python() or not _jax_has(common_device(tensors), mode):
        return _run_plain(op, arguments)
    if is_in_graph:
        if mode == "auto" and _has_dynamic_image(tensors) and not is_transformed():
            return _as_node(op, arguments)
        return _as_told(op, arguments, mode)
    for name in _COORDINATES.intersection(arguments):
        keep_exact(arguments[name])
    checkpoint = internals.checkpoint_hook()
    if mode != "auto" and checkpoint is None:
        return _as_told(op, arguments, mode)
    try:
        stats = _stats_of((op, *[_summary(x) for x in arguments.values()]))
    except (TypeError, RuntimeError):  # The bridge says what is wrong with it.
        return call_with_tensors(op, (), arguments)
    is_plain = mode == "plain" or (mode == "auto" and _prefers_plain(op, arguments, stats))
    if checkpoint is not None:
        is_plain = _as_in_forward(stats, checkpoint, is_plain)
    return _timed_plain(op, arguments, stats) if is_plain else _timed_kernel(op, arguments, stats)


def _as_told(op: Op, arguments: Arguments, mode: Mode) -> Tensor:
    return _run_plain(op, arguments) if mode == "plain" else call_with_tensors(op, (), arguments)


def _as_node(op: Op, arguments: Arguments) -> Tensor:
    """Leave the choice to each run of the graph.

    XLA would compile for every size, and Inductor takes minutes over a dynamic plain form.
    """
    from loopgrad.compiler.graphs.node import call_as_node

    names = [name for name, x in arguments.items() if isinstance(x, Tensor)]
    settings = {name: None if name in names else x for name, x in arguments.items()}

    def given(tensors: Sequence[Tensor]) -> Arguments:
        return settings | dict(zip(names, tensors, strict=True))

    return call_as_node(
        op,
        lambda tensors: _call(op, (), given(tensors)),
        lambda fakes: _run_plain(op, given(fakes)),
        [arguments[name] for name in names],
    )


def _fixed(setting: Any) -> Any:
    """Tie the graph to a setting that has come from a dynamic size or number."""
    if isinstance(setting, tuple):
        return tuple(map(_fixed, setting))
    if isinstance(setting, torch.SymInt | torch.SymFloat):
        return int(setting) if isinstance(setting, torch.SymInt) else float(setting)
    return setting


def _summary(x: Any) -> Hashable:
    return (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x


def _jax_has(device: torch.device, mode: Mode) -> bool:
    if mode == "auto" and (is_forked() or (device.type == "cuda" and not _jax_has_card(device))):
        return False
    return device.type in _JAX_DEVICES


@functools.cache
def _jax_has_card(device: torch.device) -> bool:
    try:
        return jax_device(device) is not None
    except RuntimeError as error:
        logging.getLogger("loopgrad").warning("loopgrad's ops will run as plain torch. %s", error)
        return False


def _has_dynamic_image(tensors: list[Tensor]) -> bool:
    return any(internals.is_dynamic(size) for x in tensors for size in x.shape[1:])


def _prefers_plain(op: Op, arguments: Arguments, stats: _CallStats) -> bool:
    if is_quicker(op.__name__, arguments):
        return True
    if torch.are_deterministic_algorithms_enabled():
        return False
    if stats.is_slower or stats in _compiled:
        return stats.is_slower
    if not _fits(op, arguments):
        return False
    price = _prices[op]
    must_wait = price.count >= _AT_ONCE and stats.spent < price.seconds
    gpu = common_device([x for x in arguments.values() if isinstance(x, Tensor)])
    if gpu.type != "cuda" or is_transformed() or internals.in_forward_mode():
        return must_wait
    is_due = price.count < _AT_ONCE or stats.spent > _SECONDS_BEFORE_TIMING
    if not is_due or torch.cuda.is_current_stream_capturing():
        return True
    return _loses_on_gpu(op, arguments, stats, gpu, must_wait)


def _loses_on_gpu(
    op: Op, arguments: Arguments, stats: _CallStats, gpu: torch.device, must_wait: bool
) -> bool:
    """Time both forms. A kernel is compiled only if the plain step is longer than the bridge."""
    if stats.plain_step is None:
        stats.plain_step = stopwatch.step_seconds(functools.partial(_run_plain, op), arguments)
        has_backward = torch.is_grad_enabled() and internals.any_requires_grad(**arguments)
        stats.is_slower = stats.plain_step < stopwatch.bridge_seconds(gpu, has_backward)
        _prices[op].count += stats.is_slower
    if stats.is_slower or (must_wait and math.isfinite(stats.plain_step)):
        return True
    step = stopwatch.step_seconds(lambda given: _timed_kernel(op, given, stats), arguments)
    stats.is_slower = stats.plain_step < step
    return stats.is_slower


def _fits(op: Op, arguments: Arguments) -> bool:
    """Whether there is ample memory for what the plain form holds and the kernel does not."""
    first = next(iter(arguments.values()))
    size = held_values(op.__name__, arguments) * max(4, first.itemsize)
    if size < _FEWEST_BYTES_WEIGHED or first.is_meta:
        return True
    if not first.is_cuda:
        return size < _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(first.device) - torch.cuda.memory_allocated(first.device)
    return size < _SHARE_OF_FREE_MEMORY * (torch.cuda.mem_get_info(first.device)[0] + cached)


def _as_in_forward(stats: _CallStats, checkpoint: Any, is_plain: bool) -> bool:
    """A checkpoint runs the op again in backward, and must find the same tensors saved."""
    if stats.was_checkpointed_plain is None or not (stats.checkpoints or internals.in_backward()):
        stats.was_checkpointed_plain = is_plain
    if not internals.in_backward():
        stats.checkpoints.add(checkpoint)
    return stats.was_checkpointed_plain


def _timed_plain(op: Op, arguments: Arguments, stats: _CallStats) -> Tensor:
    start = time.perf_counter()
    if internals.is_profiling() and current_mode() == "auto":
        with internals.profiled(f"loopgrad::{op.__name__} (plain)"):
            y = _run_plain(op, arguments)
    else:
        y = _run_plain(op, arguments)
    # Neither clock sees backward, which adds more to a plain step than to a compile.
    stats.spent += stats.plain_step or (1 + y.requires_grad) * (time.perf_counter() - start)
    return y


def _timed_kernel(op: Op, arguments: Arguments, stats: _CallStats) -> Tensor:
    start, is_new = time.perf_counter(), _compiled.pop(stats, True)
    y = call_with_tensors(op, (), arguments)
    _compiled[stats] = None
    if is_new:
        price, seconds = _prices[op], time.perf_counter() - start
        # A kernel from a cache must not make the next one look cheap.
        price.count, price.seconds = price.count + 1, max(seconds, 0.9 * price.seconds)
        if len(_compiled) > _MOST_COMPILED:
            _compiled.popitem(last=False)[0].spent = 0
    return y


def _run_plain(op: Op, arguments: Arguments) -> Tensor:
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    device = common_device(list(tensors.values()))
    if not all(is_regular(x) and x.device == device for x in tensors.values()):
        check_arguments(op, (), arguments)
        arguments = arguments | {name: x.to(device) for name, x in tensors.items()}
    form = getattr(plain, op.__name__)
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        form = torch.autocast(device.type, enabled=False)(form)  # The op has cast what it casts.
    return form(**arguments).contiguous()
