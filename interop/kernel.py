"""A flat JAX function at fixed shapes: traced once, pruned, and compiled on its first run."""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import torch
from jax.interpreters import partial_eval
from torch import Tensor

from loopgrad.interop import handoff
from loopgrad.interop.process import check_not_forked
from loopgrad.interop.settings import Target, Width, entered
from loopgrad.interop.specs import spec_of_result
from loopgrad.interop.steps import Flat, Mask, Specs, Step, Vjp

# Each of the two kernel caches, of calls and of their derivatives, keeps this many.
CACHE_SIZE = 512


class Kernel:
    """The traced form of `call`, or of what `steps` derive from it.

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
        steps: tuple[Step, ...],
    ) -> None:
        self.inputs, self.target, self.width = inputs, target, width
        self.call, self.steps = call, steps
        with entered(target, width):
            self._traced = jax.make_jaxpr(fn)(*(spec.aval() for spec in inputs))
        self.outputs = tuple(map(spec_of_result, self._traced.out_avals))
        self._pruned, self.reads = self._prune((True,) * len(self.outputs))
        self._saved: dict[Mask, Mask] = {}

    def derive(self, step: Step, batch: int | None = None) -> "Kernel":
        """The kernel that `step` makes of this one."""
        return _derive(self, step, batch)

    def saved_for(self, wanted: Mask) -> Mask:
        """Which inputs the gradients of the `wanted` ones read."""
        if wanted not in self._saved:
            every = tuple(spec.differentiable for spec in self.outputs)
            try:
                self._saved[wanted] = self.derive(Vjp(wanted, every)).reads[: len(wanted)]
            except Exception:  # With no VJP it still runs forward; backward will raise this.
                self._saved[wanted] = self.reads
        return self._saved[wanted]

    def run(self, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
        """Compute the outputs, outside autograd. An input that is not read may be None."""
        check_not_forked()
        device = self.target.device
        if device.type == "meta":
            return tuple(torch.empty(s, dtype=d, device=device) for s, d in self.outputs)
        read = list(compress(tensors, self.reads))
        if self.width is Width.NARROW:
            return handoff.execute(self._compiled, read, device)
        with jax.enable_x64(True):
            return handoff.execute(self._compiled, read, device)

    @functools.cached_property
    def _compiled(self) -> Any:
        here = jax.sharding.SingleDeviceSharding(handoff.jax_device(self.target.device))
        avals = [spec.aval() for spec in compress(self.inputs, self.reads)]
        abstract = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for x in avals]
        # The trace has fixed every dtype, and only x64 mode lowers and runs all 64-bit ones.
        with entered(self.target, Width.NARROW if self.width is Width.NARROW else Width.WIDE):
            return jax.jit(self._pruned, out_shardings=here).lower(*abstract).compile()

    def _prune(self, needed: Mask) -> tuple[Flat, Mask]:
        """The function from the inputs that the needed outputs read to those outputs."""
        jaxpr, constants, reads = partial_eval.dce_jaxpr_consts(self._traced.jaxpr, needed)
        kept = list(compress(self._traced.consts, constants))

        def loopgrad_kernel(*read: Any) -> list[Any]:
            return jax.core.eval_jaxpr(jaxpr, kept, *read)

        return loopgrad_kernel, tuple(reads)


@functools.lru_cache(CACHE_SIZE)
def _derive(parent: Kernel, step: Step, batch: int | None) -> Kernel:
    check_not_forked()
    pruned, reads = parent._prune(step.needed(parent.outputs))
    fn = step.function(lambda *inputs: pruned(*compress(inputs, reads)), batch)
    inputs, _ = step.signature(parent.inputs, parent.outputs, batch)
    return Kernel(fn, inputs, parent.target, parent.width, parent.call, (*parent.steps, step))
