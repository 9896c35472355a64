"""Run a plan on one call's arrays, and hand its results and writes back to the caller."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.elements.lower.emit import Emitted
from loopgrad.compiler.elements.plan import Alias, Fresh, Part, Plan, Write
from loopgrad.compiler.elements.stages import apply_stage
from loopgrad.compiler.elements.tracing.proxy import TracedTensor
from loopgrad.compiler.errors import CompileError
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.overlap import overlap as guards_overlap
from loopgrad.compiler.guards.state import State
from loopgrad.interop.bridge.entry import call_with_tensors
from loopgrad.interop.bridge.op import is_transformed, is_untraced
from loopgrad.interop.naming import name_of
from loopgrad.interop.runtime.handoff import resizable
from loopgrad.interop.runtime.uploads import moved
from loopgrad.interop.torch_internals import is_view

_LINKED = "loopgrad: the elements that this write gave a gradient"


def attempt(plan: Plan, state: State) -> tuple[Any, Exception | None]:
    """The program's outputs, or what this call must raise. Nothing is changed yet."""
    if (refused := overlap(plan, state)) is not None:
        return None, refused
    on_jax = state.has_jax_arrays
    outputs = _run_on_jax(plan, state) if on_jax else _run_on_torch(plan, state)
    error = plan.failure(outputs, state)
    return (outputs, None) if error is None else (None, error)


def finish(plan: Plan, state: State, outputs: Any) -> Any:
    """Do what the function would do for the arguments that `state` was captured from."""
    result, changes = deliver(plan, state, outputs)
    for position, contents in changes:
        effects.apply(state.objects[position], contents)
    if plan.error is not None:
        raise plan.error
    return result


def deliver(plan: Plan, state: State, outputs: Any) -> tuple[Any, list[effects.Change]]:
    """Write to the tensors, and build the result and the changes to other objects."""
    for write in plan.writes:
        _write_back(write, state.arrays[write.position], outputs[write.output])
    values: list[Any] = [
        isinstance(x, Fresh) and _fresh(x, outputs[x.output]) for x in plan.results
    ]
    for i, result in enumerate(plan.results):
        if not isinstance(result, Fresh):
            is_alias = isinstance(result, Alias)
            values[i] = _view(result, (state.arrays if is_alias else values)[result[0]])
    return plan.template.fill(values, state)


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
    extras = map(jnp.from_dlpack, plan.emitted.extras)
    return _trimmed(plan, plan.emitted.executable.jitted(*inputs, *extras))


def _run_on_torch(plan: Plan, state: State) -> Any:
    tensors = [state.arrays[position] for position in plan.touched]
    device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
    written = {write.position for write in plan.writes}
    # Backward may read an input, and must not find what this call has written there.
    inputs = [
        _without_stale_history(plan, p, state).clone() if p in written else state.arrays[p]
        for p in plan.emitted.inputs
    ]
    inputs, extras = [moved(x, device) for x in inputs], _extras(plan.emitted, device)
    outputs: dict[int, Tensor] = {}
    flags: list[Tensor] = []  # They come last, and are read in backward.

    def unused() -> set[int]:
        skipped = plan.unused(flags) if flags else ()
        return {i for i, position in enumerate(plan.emitted.inputs) if position in skipped}

    roundable = {i for i, p in enumerate(plan.emitted.inputs) if p in plan.roundable}
    for stage in plan.stages:
        given = [*inputs, *[outputs[i] for i in stage.given]]
        shared = {i for i, x in enumerate(given) if i >= len(inputs) or id(x) in state.positions}
        apply = functools.partial(apply_stage, stage, shared, roundable, unused)
        results = call_with_tensors(stage.function, given + extras, {}, name_of(state.fn), apply)
        outputs.update(zip(stage.outputs, results, strict=True))
    found = _trimmed(plan, [outputs[i] for i in range(len(outputs))])
    flags += [found[i] for i in plan.uses]
    return found


def _trimmed(plan: Plan, outputs: list[Any]) -> list[Any]:
    for i, shape in plan.emitted.trimmed.items():
        part = outputs[i][: math.prod(shape)].reshape(shape)
        outputs[i] = part.clone() if isinstance(part, Tensor) else part  # so that it is no view
    return outputs


def _extras(emitted: Emitted, device: torch.device) -> list[Tensor]:
    """The program's own tensors, which go to each device once."""
    if device in emitted.uploaded:
        return emitted.uploaded[device]
    with torch.inference_mode(False):  # A later call may save them for backward.
        extras = [extra.to(device) for extra in emitted.extras]
        # The bridge takes its mode and its device from tensors.
        if emitted.has_64_bits or not (extras or emitted.inputs):
            extras.append(torch.zeros((), dtype=torch.float64, device=device))
    if all(map(is_untraced, extras)):
        emitted.uploaded[device] = extras
    return extras


def is_stale(write: Write, target: Tensor) -> bool:
    """Whether a buffer's history is an earlier call's, and covers only what is overwritten unread.

    Eager torch would keep that history, and fail in its second backward.
    """
    linked = _linked(target)
    return linked is not None and (write.kept is None or not (write.kept & linked).any())


def has_our_history(array: object) -> bool:
    return isinstance(array, Tensor) and _linked(array) is not None


def mark_history(target: Tensor, linked: np.ndarray) -> bool:
    """Note that all of a tensor's history, if it has one, is from the call that has just run."""
    if target.grad_fn is None or is_view(target) or is_transformed():
        return False
    target.grad_fn.metadata[_LINKED] = linked  # type: ignore[index]
    return True


def _linked(target: Tensor) -> np.ndarray | None:
    node = target.grad_fn
    return None if node is None else node.metadata.get(_LINKED)  # type: ignore[attr-defined]


def _without_stale_history(plan: Plan, position: int, state: State) -> Tensor:
    (write,) = (write for write in plan.writes if write.position == position)
    target = state.arrays[position]
    return target.detach() if is_stale(write, target) else target


def _write_back(write: Write, target: Tensor, values: Tensor) -> None:
    if is_stale(write, target):
        target.detach_()
    is_ours = not target.requires_grad
    memory = target.data if write.is_unversioned else target
    memory.copy_(values if write.has_gradient else values.detach())
    if is_ours:
        mark_history(target, write.linked)


def overlap(plan: Plan, state: State) -> CompileError | None:
    """The refusal of a call that writes to memory which the trace knows under two names."""
    site = next((site for site, _ in reversed(plan.emitted.notes) if site), None)
    writes = [write.position for write in plan.writes]
    return guards_overlap(state, plan.touched, writes, plan.changed, site)


def _view(alias: Alias | Part, tensor: Tensor) -> Tensor:
    if alias.view is not None:
        shape, strides, offset = alias.view
        tensor = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
    return tensor.detach() if alias.detached else tensor


def _fresh(result: Fresh, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if result.cls is TracedTensor:
        if result.has_gradient and not value.requires_grad and not is_transformed():
            value = value.requires_grad_().clone()  # A leaf could not be changed in place.
        return resizable(value if result.has_gradient else value.detach()).to(result.device)
    return result.cls.from_array(value.numpy(force=True))
