"""Run a plan on one call's arrays, and hand its results and writes back to the caller."""

import copy
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from loopgrad.compiler import effects
from loopgrad.compiler.errors import refusal
from loopgrad.compiler.memory import extent
from loopgrad.compiler.plan import Alias, Fresh, Plan, Write
from loopgrad.compiler.proxy import TracedTensor
from loopgrad.compiler.state import State
from loopgrad.interop.bridge import is_concrete, is_transformed
from loopgrad.interop.entry import call_with_tensors
from loopgrad.interop.torch_internals import is_view

_LINKED = "loopgrad: the elements that this write gave a gradient"


def execute(plan: Plan, state: State) -> Any:
    """Do what the function would do for the arguments that `state` was captured from."""
    on_jax = any(about.is_jax for about in state.described)
    outputs = _run_on_jax(plan, state) if on_jax else _run_on_torch(plan, state)
    for output, shape in plan.emitted.trimmed.items():
        outputs[output] = outputs[output][: math.prod(shape)].reshape(shape)
    for output, error in plan.checks:
        flags = outputs[output]
        readable = not isinstance(flags, jax.core.Tracer) if on_jax else is_concrete(flags)
        if readable and flags.any():
            raise copy.copy(error)
    for write in plan.writes:
        _write_back(write, state.arrays[write.position], outputs[write.output])
    values = [
        _view(result, state)
        if isinstance(result, Alias)
        else _fresh(result, outputs[result.output])
        for result in plan.results
    ]
    result, changes = plan.template.fill(values, state)
    for position, contents in changes:
        effects.apply(state.objects[position], contents)
    if plan.error is not None:
        raise plan.error
    return result


def as_jax(state: State, position: int) -> jax.Array:
    """An input as a JAX array, with no link to torch's autograd."""
    array = state.arrays[position]
    if not isinstance(array, Tensor):
        return array
    value = state.value(position)
    assert value is not None
    return jnp.from_dlpack(value.contiguous())


def _run_on_jax(plan: Plan, state: State) -> Any:
    for position in plan.touched:
        about = state.described[position]
        if not about.is_jax and (
            about.differentiable or any(w.position == position for w in plan.writes)
        ):
            raise TypeError(
                f"`{state.paths[position]}` is a torch tensor that needs a gradient or is written "
                "to, but the call has JAX arrays. Pass one framework's arrays."
            )
    inputs = [as_jax(state, position) for position in plan.emitted.inputs]
    return plan.emitted.executable.jitted(*inputs, *map(jnp.from_dlpack, plan.emitted.extras))


def _run_on_torch(plan: Plan, state: State) -> Any:
    if plan.writes:
        _check_no_overlap(plan, state)
    tensors = [state.arrays[position] for position in plan.touched]
    device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
    written = {write.position for write in plan.writes}
    # Backward may read an input, and must not find what this call has written there.
    inputs = [
        (_without_stale_history(plan, p, state).clone() if p in written else state.arrays[p]).to(
            device
        )
        for p in plan.emitted.inputs
    ]
    inputs += [extra.to(device) for extra in plan.emitted.extras]
    if plan.emitted.has_64_bits or not inputs:  # The bridge takes its mode and device from tensors.
        inputs.append(torch.zeros((), dtype=torch.float64, device=device))
    return call_with_tensors(plan.emitted.executable.function, inputs, {})


def _is_stale(write: Write, target: Tensor) -> bool:
    """Whether a buffer's history is an earlier call's, and covers only what is overwritten unread.

    Eager torch would keep that history, and fail in its second backward.
    """
    node = target.grad_fn
    linked = None if node is None else node.metadata.get(_LINKED)  # type: ignore[attr-defined]
    return linked is not None and (write.kept is None or not (write.kept & linked).any())


def _without_stale_history(plan: Plan, position: int, state: State) -> Tensor:
    (write,) = (write for write in plan.writes if write.position == position)
    target = state.arrays[position]
    return target.detach() if _is_stale(write, target) else target


def _write_back(write: Write, target: Tensor, values: Tensor) -> None:
    if _is_stale(write, target):
        target.detach_()
    is_ours = not target.requires_grad and not is_transformed()
    target.copy_(values if write.has_gradient else values.detach())
    if is_ours and target.grad_fn is not None and not is_view(target):
        target.grad_fn.metadata[_LINKED] = write.linked  # type: ignore[index]


def _check_no_overlap(plan: Plan, state: State) -> None:
    spans = {
        p: _bytes_spanned(state.arrays[p]) for p in plan.touched if is_concrete(state.arrays[p])
    }
    for write, other in itertools.product(plan.writes, spans):
        if write.position in spans and other != write.position:
            (low, high), (other_low, other_high) = spans[write.position], spans[other]
            if low < other_high and other_low < high:
                raise refusal(
                    f"`{state.paths[write.position]}` is written to, and shares memory with "
                    f"`{state.paths[other]}`",
                    next((site for site, _ in reversed(plan.emitted.notes) if site), None),
                    "Pass the whole tensor once and slice it inside, or clone one of the two.",
                )


def _bytes_spanned(tensor: Tensor) -> tuple[int, int]:
    _, cells = extent(tensor.shape, tensor.stride())
    return tensor.data_ptr(), tensor.data_ptr() + cells * tensor.element_size()


def _view(alias: Alias, state: State) -> Tensor:
    tensor = state.arrays[alias.position]
    if alias.view is not None:
        shape, strides, offset = alias.view
        tensor = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
    return tensor.detach() if alias.detached else tensor


def _fresh(result: Fresh, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if result.cls is TracedTensor:
        if result.has_gradient and not value.requires_grad and not is_transformed():
            value = value.requires_grad_()
        return (value if result.has_gradient else value.detach()).to(result.device)
    return result.cls.from_array(value.numpy(force=True))
