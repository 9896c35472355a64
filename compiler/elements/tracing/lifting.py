"""Put proxies in the place of the caller's tensors and JAX arrays."""

from typing import Any

import jax
import torch
from torch import Tensor

from loopgrad.compiler.elements.tracing.proxy import TracedTensor
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.errors import Site, refusal
from loopgrad.compiler.trees import Arguments, replace
from loopgrad.interop.torch_internals import is_stand_in_class


def lift(tracer: Tracer, value: Any) -> Any:
    """The proxy for one of the caller's tensors. Anything else is left as it is."""
    if not isinstance(value, Tensor):
        return value
    position = tracer.state.positions.get(id(value))
    if position is None:
        tracer.refuse(
            "this tensor is reached in a way that the guards cannot follow, so it would be frozen",
            "Pass it as an argument, or keep it in an attribute, a global or a closure.",
        )
    if position not in tracer.inputs.proxies:
        if _has_own_rules(type(value)):
            tracer.refuse(
                f"`{tracer.state.paths[position]}` is a {type(value).__name__}, which may give "
                "torch's functions another meaning",
                "Pass a plain tensor.",
            )
        about = tracer.state.described[position]
        if about.dtype.is_complex:
            tracer.refuse("complex values cannot be traced", "Keep real and imaginary parts apart.")
        tracer.inputs.proxies[position] = TracedTensor(tracer.inputs.view(position), about.device)
    return tracer.inputs.proxies[position]


def lift_all(tracer: Tracer, tree: Any) -> Any:
    return replace(tree, lambda leaf: lift(tracer, leaf))


def _has_own_rules(kind: type) -> bool:
    """Torch's own stand-ins, such as a fake tensor, mean what a plain tensor does."""
    return kind not in (Tensor, torch.nn.Parameter) and not is_stand_in_class(kind)


def lift_jax_arrays(tracer: Tracer, arguments: Arguments, start: Site) -> Arguments:
    """Replace the JAX arrays among the arguments, which no protocol would intercept."""
    state = tracer.state

    def lift_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        position = state.positions[id(leaf)]
        return tracer.inputs.proxies.setdefault(
            position, TracedTensor(tracer.inputs.view(position))
        )

    def lift_argument(value: Any) -> Any:
        has_arrays = any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
        return jax.tree.map(lift_leaf, value) if has_arrays else value

    if not state.has_jax_arrays:
        return arguments
    args, kwargs = arguments
    lifted = (
        [lift_argument(x) for x in args],
        {name: lift_argument(x) for name, x in kwargs.items()},
    )
    for position, about in enumerate(state.described):
        if about.is_jax and position not in tracer.inputs.proxies:
            cause = f"`{state.paths[position]}` is a JAX array that is not an argument"
            raise refusal(cause, start, "Pass it as one, or inside a tuple, list or dict.")
    return lifted
