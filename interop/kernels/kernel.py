"""A flat JAX function at fixed shapes: traced once, pruned, and compiled on its first run."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
import torch
from jax.extend.core import jaxpr_as_fun
from torch import Tensor

from loopgrad.interop.kernels.derivations import Derivation, Flags, Vjp
from loopgrad.interop.naming import name_of
from loopgrad.interop.runtime import devices, handoff, memory
from loopgrad.interop.runtime.process import check_not_forked
from loopgrad.interop.settings import Target, Width, entered
from loopgrad.interop.specs import Flat, Specs, spec_of_result
from loopgrad.ops.tracing.jax_internals import pruned

# How many entries each cache of kernels keeps.
CACHE_SIZE = 256


class Kernel:
    """The traced form of `call`, or of what `derivations` derive from it.

    Derivatives come from the trace, not from the Python function, so they always belong to the
    values that forward computed.
    """

    def __init__(
        self,
        fn: Flat,
        inputs: Specs,
        target: Target,
        width: Width,
        call: Any,
        derivations: tuple[Derivation, ...],
    ) -> None:
        self.inputs, self.target, self.width = inputs, target, width
        self.call, self.derivations = call, derivations
        devices.start(target.device)
        with entered(target, width):
            self.traced = jax.make_jaxpr(fn)(*(spec.aval() for spec in inputs))
        self.outputs = tuple(map(spec_of_result, self.traced.out_avals))
        self.differentiable = tuple(spec.differentiable for spec in self.outputs)
        self._needed, reads = pruned(self.traced, (True,) * len(self.outputs))
        self._pruned, self.reads = jaxpr_as_fun(self._needed), tuple(reads)
        self._saved: dict[Flags, Flags] = {}
        self._is_on_card = target.device.type == "cuda"
        self._runners: dict[bool, handoff.Runner] = {}

    @functools.cached_property
    def label(self) -> str:
        return label_of(self.call, self.derivations)

    def function(self, *inputs: Any) -> list[Any]:
        """The traced function."""
        return list(self._pruned(*compress(inputs, self.reads)))

    def derive(self, derivation: Derivation, batch: int | None = None) -> "Kernel":
        """The kernel that `derivation` makes of this one."""
        return _derive(self, derivation, batch)

    def vjp(self, wanted: Flags, given: Flags) -> "Kernel":
        """`derive(Vjp(wanted, given))`, quick enough for every backward pass."""
        return _vjp(self, wanted, given)

    def saved_for(self, wanted: Flags) -> Flags:
        """Which inputs the gradients of the `wanted` ones read."""
        if wanted not in self._saved:
            try:
                self._saved[wanted] = self.vjp(wanted, self.differentiable).reads[: len(wanted)]
            except Exception:  # With no VJP it still runs forward; backward will raise this.
                self._saved[wanted] = self.reads
        return self._saved[wanted]

    def run(self, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
        """Compute the outputs, outside autograd. An input that is not read may be None."""
        check_not_forked()
        try:
            return self._run(tensors)
        except jax.errors.JaxRuntimeError as error:
            if not memory.has_run_out(error):
                raise
        return memory.retried(lambda: self._run(tensors), self.target.device)

    def run_once(self, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
        """`run`, for a kernel that will have no other call."""
        self.target = self.target._replace(runs_once=True)
        return self.run(tensors)

    def _run(self, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
        is_repeatable = self._is_on_card and torch.are_deterministic_algorithms_enabled()
        if is_repeatable not in self._runners:
            self._runners[is_repeatable] = self._build(is_repeatable)
        return self._runners[is_repeatable](compress(tensors, self.reads))

    @contextlib.contextmanager
    def lowering(self) -> Iterator[tuple[Flat, Specs]]:
        """The function that is compiled and its inputs, under the settings that lower it."""
        # The trace has fixed every dtype, and only x64 mode lowers and runs all 64-bit ones.
        with entered(self.target, Width.NARROW if self.width is Width.NARROW else Width.WIDE):
            yield self._pruned, tuple(compress(self.inputs, self.reads))

    def _build(self, is_repeatable: bool) -> handoff.Runner:
        """The JAX function may have a `rewrite_for_cpu`, which makes a quicker one of a jaxpr."""
        device, outputs = self.target.device, self.outputs
        rewrite = getattr(self.call and self.call.fn, "rewrite_for_cpu", None)
        if device.type == "meta":
            return lambda _: tuple(torch.empty(s, dtype=d, device=device) for s, d in outputs)
        with self.lowering() as (fn, read):
            if rewrite and device.type == "cpu" and not self.target.runs_once:
                fn = rewrite(self._needed)
            runner = handoff.build(fn, read, outputs, self.target, is_repeatable)
        return runner if self.width is Width.NARROW else functools.partial(_run_wide, runner)

    def _prune(self, needed: Flags) -> tuple[Flat, Flags]:
        """The function from the inputs that the needed outputs read to those outputs."""
        smaller, reads = pruned(self.traced, needed)
        return jaxpr_as_fun(smaller), tuple(reads)


def label_of(call: Any, derivations: tuple[Derivation, ...]) -> str:
    """What the profiler and `grad_fn` call a kernel."""
    return f"loopgrad::{call.name or name_of(call.fn)}{''.join(d.suffix for d in derivations)}"


def _run_wide(runner: handoff.Runner, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    with jax.enable_x64(True):
        return runner(tensors)


@functools.lru_cache(CACHE_SIZE)
def _vjp(parent: Kernel, wanted: Flags, given: Flags) -> Kernel:
    return _derive(parent, Vjp(wanted, given), None)


@functools.lru_cache(CACHE_SIZE)
def _derive(parent: Kernel, derivation: Derivation, batch: int | None) -> Kernel:
    check_not_forked()
    function, reads = parent._prune(derivation.needed(parent.outputs))
    fn = derivation.function(lambda *inputs: function(*compress(inputs, reads)), batch)
    inputs, _ = derivation.signature(parent.inputs, parent.outputs, batch)
    return Kernel(
        fn, inputs, parent.target, parent.width, parent.call, (*parent.derivations, derivation)
    )
