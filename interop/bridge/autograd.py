"""The one autograd Function: it applies a kernel, and its rules apply derived kernels.

Because each rule goes through `apply` again, every order and every nesting of transforms
follows with no further code.
"""

import functools
import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.graph_op import kernel_of, launch
from loopgrad.interop.kernels.derivations import Flags, Jvp, Vmap, spread
from loopgrad.interop.kernels.sketch import AnyKernel, Sketch


def apply(kernel: AnyKernel, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """Run a kernel as a differentiable torch op."""
    if internals.in_func_transform():
        return named(_Transformable, kernel.label).apply(kernel, *tensors)
    if (
        torch.is_grad_enabled() and internals.any_requires_grad(*tensors)
    ) or internals.in_forward_mode():
        return named(JaxFunction, kernel.label).apply(kernel, *tensors)
    if internals.is_profiling():
        with internals.profiled(kernel.label):
            return launch(kernel, tensors)
    return launch(kernel, tensors)


@functools.cache
def named(function: type[torch.autograd.Function], label: str) -> Any:
    """The profiler and `grad_fn` take their names from a Function's class, which costs no time."""
    return type(label, (function,), {})


def _remember(ctx: Any, kernel: AnyKernel, tensors: Sequence[Any], outputs: Any) -> None:
    ctx.kernel = kernel
    ctx.set_materialize_grads(False)
    if False in kernel.differentiable:
        ctx.mark_non_differentiable(*compress(outputs, map(operator.not_, kernel.differentiable)))
    wanted = ctx.needs_input_grad[1:]
    if True in wanted:
        ctx.save_for_backward(*_only(tensors, kernel.saved_for(wanted)))
        # `next_functions` has an entry for each tensor argument, and none for a None.
        ctx.passed = [t is not None for t in tensors] if sum(wanted) > 1 else None
    if internals.in_forward_mode():
        ctx.save_for_forward(*tensors)


def _only(tensors: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return [t if kept else None for t, kept in zip(tensors, mask, strict=True)]


def _asked_for(ctx: Any) -> Flags:
    """The inputs whose gradients this backward pass will use."""
    wanted = ctx.needs_input_grad[1:]
    if ctx.passed is None or internals.dispatch_modes():
        return wanted
    edges = spread(ctx.next_functions, ctx.passed)
    return tuple([w and internals.engine_wants(e[0]) for w, e in zip(wanted, edges, strict=True)])


def _apply_derived(kernel: AnyKernel, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    read = _only(tensors, kernel.reads)
    if not internals.has_legacy_batch(read):
        return apply(kernel, read)

    def run(axes: tuple[int | None, ...], plain: list[Any]) -> tuple[Tensor, ...]:
        batch = next(t.shape[0] for t, axis in zip(plain, axes, strict=True) if axis == 0)
        return apply(kernel.derive(Vmap(axes), batch), plain)

    return internals.over_legacy_batch(run, read)


def pull_back(
    kernel: AnyKernel, saved: Sequence[Any], cotangents: Sequence[Any], wanted: Flags
) -> Sequence[Any]:
    """A gradient for each wanted input, and None for the others. A cotangent may be None."""
    given = tuple([c is not None for c in _only(cotangents, kernel.differentiable)])
    if True not in given or True not in wanted:
        return (None,) * len(wanted)
    inputs = (*saved, *compress(cotangents, given))
    return spread(_apply_derived(kernel.vjp(wanted, given), inputs), wanted)


class JaxFunction(torch.autograd.Function):
    """Arguments: a kernel, then its inputs."""

    @staticmethod
    def forward(ctx: Any, kernel: AnyKernel, *tensors: Any) -> tuple[Tensor, ...]:
        outputs = launch(kernel, tensors)
        _remember(ctx, kernel, tensors, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *pull_back(ctx.kernel, ctx.saved_tensors, cotangents, _asked_for(ctx))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        kernel = ctx.kernel
        pairs = zip(tangents, kernel.inputs, strict=True)
        derivation = Jvp(tuple(t is not None and spec.differentiable for t, spec in pairs))
        # Torch lets a tangent's dtype differ from its primal's; JAX does not.
        given = [
            t.to(x.dtype)
            for t, x in compress(zip(tangents, kernel.inputs, strict=True), derivation.given)
        ]
        pushed = _apply_derived(kernel.derive(derivation), (*ctx.saved_tensors, *given))
        return tuple(spread(pushed, kernel.differentiable))


class _Transformable(JaxFunction):
    """The same Function in the form that `torch.func` needs, which is slower to apply."""

    @staticmethod
    def forward(kernel: AnyKernel, *tensors: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        return launch(kernel, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], kernel: AnyKernel, *tensors: Any) -> Any:
        if isinstance(info.batch_size, torch.SymInt):
            kernel = Sketch(
                kernel.call,
                kernel.derivations,
                kernel.inputs,
                kernel.outputs,
                kernel.target,
                kernel.width,
            )
        outputs = apply(kernel.derive(Vmap(in_dims[1:]), info.batch_size), tensors)
        return outputs, (0,) * len(outputs)


def apply_operator(*arguments: Any) -> list[Tensor]:
    """An exported graph calls the operator directly, and is as differentiable as the function."""
    return list(apply(*kernel_of(*arguments)))
