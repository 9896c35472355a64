"""Run a plan's program on tensors, so that autograd treats its results as the plain function's."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor

from loopgrad.compiler.lowering.scans.residuals import halves_of
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.autograd import apply, pull_back
from loopgrad.interop.bridge.graph_op import is_observed
from loopgrad.interop.bridge.histories import Gradients, with_histories
from loopgrad.interop.bridge.op import is_transformed
from loopgrad.interop.kernels.derivations import spread
from loopgrad.interop.kernels.kernel import Kernel
from loopgrad.interop.kernels.sketch import AnyKernel
from loopgrad.interop.saved.tolerance import copy_to_save


class Stage(NamedTuple):
    """The part of a program that gives some of its outputs.

    A result that others are computed from gets their gradient, so it ends a stage. The function
    takes the program's inputs, then the earlier outputs in `given`, and then its extras.
    """

    function: Callable[..., list[jax.Array]]
    outputs: Sequence[int]
    sources: Sequence[Collection[int]]  # by output: the arguments that its gradient may reach
    given: Sequence[int] = ()


def apply_stage(
    stage: Stage, to_copy: Collection[int], roundable: Collection[int],
    unused: Callable[[], Collection[int]], kernel: AnyKernel, tensors: Sequence[Tensor],
) -> Sequence[Tensor]:  # fmt: skip
    """As the bridge's `apply`. The collections hold positions among the tensors.

    Backward computes most values again, so it keeps copies of what the caller could
    change. A codec may round only the `roundable` ones. Those that the call left `unused` get None.
    """
    has_history = torch.is_grad_enabled() and internals.any_requires_grad(*tensors)
    if not has_history or is_transformed() or is_observed(tensors):
        return apply(kernel, tensors)
    sources = [{i for i in each if tensors[i].requires_grad} for each in stage.sources]
    reached = set().union(*sources)
    wanted = tuple(i in reached for i in range(len(tensors)))
    reads = kernel.saved_for(wanted) if reached else (False,) * len(tensors)
    can_keep = reached and isinstance(kernel, Kernel) and not internals.in_forward_mode()
    halves = halves_of(kernel, wanted) if can_keep else None
    roundable = () if halves and not halves.bears_rounding else roundable
    saved = [
        None if not reads[i] else copy_to_save(x, i not in roundable, is_shared=i in to_copy)
        for i, x in enumerate(tensors)
    ]
    with torch.no_grad():
        given = [x if y is None else y for x, y in zip(tensors, saved, strict=True)]
        outputs = apply(halves.forward if halves else kernel, given)
    results, residuals = outputs[: len(kernel.outputs)], outputs[len(kernel.outputs) :]
    saved += [copy_to_save(x, is_exact=True, is_shared=False) for x in residuals]

    def pullback(saved: Sequence[Any], cotangents: Gradients, asked: Collection[int]) -> Gradients:
        flags = tuple(i in asked for i in range(len(wanted)))
        if halves and _is_first_order(cotangents):
            backward = halves.backward(flags, tuple(g is not None for g in cotangents))
            gradients = spread(
                apply(backward, [*saved, *(g for g in cotangents if g is not None)]), flags
            )
        else:
            gradients = pull_back(kernel, saved[: len(wanted)], cotangents, flags)
        skipped = () if internals.has_legacy_batch(gradients) or is_transformed() else unused()
        return [
            None if i in skipped and g is not None and not g.any() else g
            for i, g in enumerate(gradients)
        ]

    return with_histories(kernel.label, results, tensors, sources, saved, pullback)


def _is_first_order(cotangents: Gradients) -> bool:
    """Whether nothing differentiates, batches or traces this backward pass."""
    given = [g for g in cotangents if g is not None]
    is_watched = is_transformed() or is_observed(given) or internals.has_legacy_batch(given)
    return not (torch.is_grad_enabled() or internals.in_forward_mode() or is_watched)
