"""Run a loop in XLA, as one node of torch's autograd graph."""

import functools
import math
from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.contexts import Settings
from loopgrad.compiler.ir.graphs import Graph, Value, is_discrete, operands
from loopgrad.compiler.lowering.scans.residuals import Halves
from loopgrad.compiler.lowering.scans.staged import staged
from loopgrad.compiler.recorded.lower.graphs import scan
from loopgrad.compiler.recorded.replay import loop_in_torch
from loopgrad.compiler.runtime.surprises import have_same_surprises, surprise
from loopgrad.interop.bridge.histories import Gradients, with_histories
from loopgrad.interop.kernels.derivations import spread
from loopgrad.interop.kernels.kernel import CACHE_SIZE, Kernel
from loopgrad.interop.runtime.transfers import moved
from loopgrad.interop.saved.tolerance import keep_exact
from loopgrad.interop.settings import Target, Width, target_for
from loopgrad.interop.specs import Flat, Spec, Specs
from loopgrad.interop.torch_internals import has_legacy_batch, profiled
from loopgrad.ops.pieces.dtypes import widen

Flags = tuple[bool, ...]


def loop_in_xla(name: str, loop: p.Loop, tensors: Sequence[Tensor], used: Flags) -> list[Tensor]:
    tensors = [moved(x, loop.device) for x in tensors]
    wanted = tuple(x.requires_grad and torch.is_grad_enabled() for x in tensors)
    kernels = _kernels(loop, wanted, used, target_for(loop.device)._replace(is_loop=True))
    count, label = len(kernels.live), f"loopgrad::{name}"
    with profiled(label):
        outputs = kernels.forward.run(tensors)
    results: Sequence[Tensor] = outputs[:count]
    total, *residuals = outputs[count:]
    is_suspect = total.is_cpu and not math.isfinite(total)
    found = surprise(compress(results, used), tensors) if is_suspect else None
    if found is not None and found not in kernels.expected:
        in_torch = loop_in_torch(loop, tensors)
        if not all(map(have_same_surprises, results[:-1], in_torch)):
            return in_torch
        kernels.expected.add(found)
    if any(kernels.live):
        saved, settings = [*tensors, *residuals], kernels.settings_in_forward()
        for x in saved if kernels.must_be_exact else ():
            keep_exact(x)
        pullback = functools.partial(_gradients, kernels, settings)
        results = with_histories(label, results, tensors, [*kernels.sources, ()], saved, pullback)
    pairs = zip(results, loop.body.outputs, strict=False)
    return [*[y.to(value.meta.device) for y, value in pairs], results[-1]]


def specs_of(loop: p.Loop) -> tuple[Spec, ...]:
    first_row = loop.constants + loop.carries
    return tuple(
        Spec((loop.length,) * (i >= first_row) + x.shape, x.meta.dtype)
        for i, x in enumerate(loop.body.inputs)
    )


class _Kernels:
    """Forward gives the loop's results, their sum, and the residuals that backward takes.

    Backward gives the gradients and their sum. A sum shows whether all its terms are finite.
    """

    def __init__(self, loop: p.Loop, wanted: Flags, used: Flags, target: Target) -> None:
        self.loop, self.wanted, self._used = loop, wanted, used
        varied, pairs = (
            {*compress(range(len(wanted)), wanted)},
            zip(gradient_sources(loop), used, strict=False),
        )
        self.sources = [found & varied if is_used else set() for found, is_used in pairs]
        self.live = (*map(bool, self.sources), False)
        self.forward = _kernel(self._forward, specs_of(loop), target)
        calls = p.calls_in(loop.body)
        self.must_be_exact = any(map(is_discrete, calls))
        if any(self.live):
            self._halves = Halves(self.forward, wanted)
            self.forward = self._halves.forward
            self.must_be_exact |= not self._halves.bears_rounding
        self.expected: set[Hashable] = set()  # the surprises that torch has confirmed
        self._settings: list[Settings] | None = None
        self._contexts = {call.op.context for call in calls if isinstance(call.op, p.Custom)}

    def settings(self) -> list[Settings]:
        """What the backward of each custom Function would read now."""
        return [context.settings() for context in self._contexts]

    def settings_in_forward(self) -> list[Settings]:
        """The guards have just found them as they were recorded, but for the tensors among them."""
        if self._settings is None or any(x.tensors for x in self._settings):
            self._settings = self.settings()
        return self._settings

    def _forward(self, *arrays: Array) -> list[Array]:
        """A GPU keeps subnormal numbers, so nothing looks at its results."""
        pairs = zip(scan(self.loop, arrays), self.live, strict=True)
        results = [y if is_live else lax.stop_gradient(y) for y, is_live in pairs]
        watched = compress(results, self._used) if self.loop.device.type == "cpu" else ()
        return [*results, _total(lax.stop_gradient([*watched]))]

    @functools.cached_property
    def backward(self) -> Kernel:
        half = self._halves.backward(self.wanted, (*self.live, False))

        def run(*arrays: Array) -> list[Array]:
            gradients = half.function(*arrays)
            return [*gradients, _total(gradients)]

        return _kernel(run, half.inputs, half.target)


def _kernel(fn: Flat, inputs: Specs, target: Target) -> Kernel:
    return Kernel(functools.partial(staged, fn), inputs, target, Width.WIDE, None, ())


_kernels = functools.lru_cache(CACHE_SIZE)(_Kernels)


def _total(arrays: Sequence[Array]) -> Array:
    sums = (widen(x).sum() for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact))
    return sum(map(jnp.abs, sums), jnp.zeros((), jnp.float32))


@functools.lru_cache(CACHE_SIZE)
def gradient_sources(loop: p.Loop) -> list[set[int]]:
    """By result, the inputs that its gradient reaches."""
    carried: list[set[int]] = [set() for _ in range(loop.carries)]
    while True:
        given = [{i} for i in range(len(loop.body.inputs))]
        for i, more in enumerate(carried):
            given[loop.constants + i] |= more
        found = _reach(loop.body, given)
        if found[: loop.carries] == carried:
            return found
        carried = found[: loop.carries]


def _reach(graph: Graph, given: list[set[int]]) -> list[set[int]]:
    known: dict[Value, set[int]] = dict(zip(graph.inputs, given, strict=True))
    for call in graph.calls:
        inputs = [known.get(x, set()) for x in operands(call.args)]
        if not call.grad or call.op is p.DETACH:
            continue
        if isinstance(call.op, p.Loop):
            found = [set().union(*[inputs[i] for i in each]) for each in gradient_sources(call.op)]
        elif isinstance(call.op, p.Custom):
            found = [set().union(*inputs * is_live) for is_live in call.op.differentiable]
        else:
            found = [set().union(*inputs[: 1 if call.op is p.OVERWRITE else None])] * len(call.outs)
        for y, each in zip(call.outs, found, strict=False):
            if y is not None and Spec(y.shape, y.meta.dtype).differentiable:
                known[y] = each
    return [known.get(y, set()) for y in graph.outputs]


def _gradients(
    kernels: _Kernels,
    settings: list[Settings],
    saved: Sequence[Tensor],
    cotangents: Gradients,
    _: Any,
) -> Gradients:
    """A gradient that is not finite is left to torch, since XLA's may part from it."""
    inputs, is_batched = saved[: len(kernels.wanted)], has_legacy_batch(cotangents)
    if not (torch.is_grad_enabled() or is_batched) and kernels.settings() == settings:
        pairs = compress(zip(cotangents, kernels.forward.outputs, strict=False), kernels.live)
        given = [inputs[0].new_zeros(s.shape, dtype=s.dtype) if g is None else g for g, s in pairs]
        *gradients, total = kernels.backward.run([*saved, *given])
        if math.isfinite(total):
            return spread(gradients, kernels.wanted)
    return _gradients_in_torch(kernels.loop, inputs, kernels.wanted, cotangents)


def _gradients_in_torch(
    loop: p.Loop, inputs: Sequence[Tensor], wanted: Flags, cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        inputs = [x.view_as(x) for x in inputs]  # One may have been computed from another.
        given = [*zip(loop_in_torch(loop, inputs), cotangents, strict=False)]
        given = [(y, g) for y, g in given if g is not None and y.requires_grad]
        if not given:
            return [None] * len(inputs)
        varied = [*compress(inputs, wanted)]
        found = torch.autograd.grad(
            [y for y, _ in given],
            varied,
            [g for _, g in given],
            create_graph=creates_graph,
            allow_unused=True,
        )
    rest = iter(found)
    return [next(rest) if is_wanted else None for is_wanted in wanted]
