"""Functions that take a slice whose length changes, once its padding is harmless."""

import math
import operator
from collections.abc import Callable
from typing import Any

from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.values import arithmetic, dispatch, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced

_Function = Callable[..., Any]


def _product(b: Builder, fn: _Function, x: Traced, y: Traced) -> Traced:
    if not (0 < len(x.shape) < 3 and 0 < len(y.shape) < 3):
        raise Unfit("a batch of matrices has a length that changes")
    s.require(b, arithmetic.compute(b, operator.eq, x.lengths[-1], y.lengths[0]))
    result = dispatch.run(b, fn, (tensors.padded(b, x, 0), tensors.padded(b, y, 0)), {}, x.device)
    return tensors.with_lengths(b, result, (*x.place.axes[:-1], *y.place.axes[1:]))


def _softmax(b: Builder, fn: _Function, x: Traced, dim: int) -> Traced:
    filled = tensors.padded(b, x, -math.inf, [dim % len(x.shape)])
    return tensors.with_lengths(b, dispatch.run(b, fn, (filled, dim), {}, x.device), x.place.axes)


HANDLERS: dict[str, Callable[..., Traced]] = {
    **dict.fromkeys(("matmul", "mm", "mv", "dot"), _product),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
}
