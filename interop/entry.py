"""Call a JAX function with pytrees of tensors."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from loopgrad.interop.arguments import check_arguments, common_device, from_numpy
from loopgrad.interop.autograd import apply
from loopgrad.interop.call import Call, specialise, static
from loopgrad.interop.graph_op import is_observed
from loopgrad.interop.process import check_not_forked
from loopgrad.interop.settings import target_for
from loopgrad.interop.specs import Spec
from loopgrad.interop.symbolic import specialise_dynamic


def call_with_tensors(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`fn(*args, **kwargs)` as one differentiable torch op. With no tensor it is just that call."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not tensors:
        return fn(*args, **kwargs)
    check_not_forked()
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record a loopgrad op. Use torch.export.export.")

    device = tensors[0].device
    if any(t.device != device or t.layout is not torch.strided or t.is_nested for t in tensors):
        check_arguments(fn, args, kwargs)
        device = common_device(tensors)
        leaves = [leaf.to(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if len(tensors) < len(leaves):
        leaves = [from_numpy(x, tensors) if isinstance(x, np.ndarray) else x for x in leaves]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    others = tuple([None if isinstance(leaf, Tensor) else static(leaf) for leaf in leaves])
    call = Call(fn, id(fn), tree, others, jax.enable_x64.value)
    inputs = tuple([Spec(t.shape, t.dtype) for t in tensors])
    find = specialise_dynamic if is_observed(tensors) else specialise
    try:
        kernel, results = find(call, inputs, target_for(device))
    except (TypeError, KeyError):
        # Checked only now, to keep a call that hits the cache quick.
        check_arguments(fn, args, kwargs)
        raise
    return results.fill(apply(kernel, tensors) if kernel.outputs else ())
