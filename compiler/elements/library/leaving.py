"""Where a value leaves torch for NumPy or Python, and loses its gradient unless told not to."""

import math
from typing import Any

import torch

from loopgrad.compiler.elements.operations import arithmetic
from loopgrad.compiler.elements.operations.standins import Like
from loopgrad.compiler.elements.tracing.memory import Access, Grad
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedArray, TracedFloat, TracedTensor
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.elements.tracing.tracer import Tracer


def leave_torch(tracer: Tracer, x: Proxy) -> Any:
    """The view through which NumPy or Python sees a tensor: with its gradient, or cut from it."""
    if tracer.through_numpy and not tracer.heap.cuts_gradients():
        return x.region._replace(access=Access.RESTORE, detach=None)
    if x.region.grad is not Grad.NONE and not tracer.heap.cuts_gradients():
        tracer.findings.cuts[running_site(), x.region.storage] = None
    return x.region._replace(access=Access.CUT)


def item(tracer: Tracer, x: Proxy) -> Any:
    """A Python number. Only a float can have a gradient, so only a float stays traced."""
    if math.prod(x.region.shape) != 1:
        raise (RuntimeError if isinstance(x, TracedTensor) else ValueError)(
            f"a tensor of shape {x.region.shape} cannot be converted to a scalar"
        )
    if not x.region.storage.dtype.is_floating_point:
        return TracedArray(x.region).number()
    view = leave_torch(tracer, x) if isinstance(x, TracedTensor) else x.region
    single = TracedArray(view._replace(shape=(), strides=()))
    return arithmetic.cast(tracer, single, Like(TracedFloat, (), (), torch.float64))


def tolist(tracer: Tracer, x: Any) -> Any:
    if not x.region.storage.dtype.is_floating_point and tracer.lanes == 1:
        return x.value().tolist()
    x = TracedArray(leave_torch(tracer, x) if isinstance(x, TracedTensor) else x.region)
    return [tolist(tracer, x[i, ...]) for i in range(len(x))] if x.ndim else item(tracer, x)
