"""What a recording holds."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.ir.contexts import Context
from loopgrad.compiler.ir.graphs import Call, Op, Value
from loopgrad.compiler.ir.primitives import Outcome


@dataclass(frozen=True, eq=False, kw_only=True)
class Applied(Op):
    """One use of an `autograd.Function`. Its call takes its tensors, and gives its results."""

    run: Any = None
    forward: list[Call]
    results: list[Value]  # as forward knows them
    differentiable: tuple[bool, ...]
    backward: list[Call]
    cotangents: list[Value]
    gradients: list[Value | None]
    context: Context


@dataclass
class Log:
    """Here a value stands for a tensor, which may be a view, and may be written to."""

    calls: list[Call] = field(default_factory=list)
    inputs: dict[Value, Tensor] = field(default_factory=dict)  # the caller's own
    constants: dict[Value, Tensor] = field(default_factory=dict)  # made from Python's data
    strides: dict[Value, tuple[int, ...]] = field(default_factory=dict)
    live: set[Value] = field(default_factory=set)  # those that have needed a gradient
    outcomes: list[Outcome] = field(default_factory=list)
    generators: list[torch.Generator] = field(default_factory=list)  # that it draws from
    unversioned: set[Value] = field(default_factory=set)  # inputs whose version has not changed
    is_probe: bool = False  # Its sizes, and so its constants, are not those of every call.
    count: int = 0  # of calls, with those inside Functions
