"""Export a loop as the torch calls that it makes, or else as its JAX program."""

from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.choice.judge import Done, Judge
from loopgrad.compiler.choice.terms import Subject
from loopgrad.compiler.errors import CompileError, CompileWarning, refusal, start_of, warn
from loopgrad.compiler.graphs.outline import (
    NEEDS_VALUES,
    NoOutline,
    outline,
    plain_run,
    with_fixed_sizes,
)
from loopgrad.compiler.guards.walk import capture
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.modes import current_mode, mode
from loopgrad.interop.torch_internals import is_fake, jit_is_tracing

# Torch exports some hundreds of calls a second.
_MOST_CALLS = 50_000

_CURE = 'Use torch.where and tensors as indices. A long loop is unrolled in mode("plain").'


def call_in_export(subject: Subject, call: Invocation) -> Any:
    cause = _why_not_plain(subject, call)
    if cause is None:
        return call.run()
    cause = f"`{subject.name}` cannot be exported as plain torch, because {cause}"
    if jit_is_tracing() or torch.onnx.is_in_onnx_export():
        raise refusal(cause, start_of(call.fn), _CURE)
    try:
        with mode("compiled"):
            answer = Judge(subject._replace(strict=True)).call(with_fixed_sizes(call))
        if not isinstance(answer, Done):
            raise answer.refusal or CompileError("it raises, or its program needs values too")
    except CompileError as error:
        if not (cause.endswith(NEEDS_VALUES) or subject.through_numpy):
            return call.run()  # Torch may manage, or else say why not.
        raise CompileError(f"{cause}\nNor can it be compiled without values: {error}") from None
    cure = f"It is exported as a JAX program, which runs where loopgrad is imported. {_CURE}"
    warn(str(refusal(cause, start_of(call.fn), cure)), CompileWarning)
    return answer.result


def _why_not_plain(subject: Subject, call: Invocation) -> str | None:
    """It is tried aside, since a run that fails would leave its first calls in the graph."""
    if current_mode() == "plain":
        return None
    if subject.through_numpy:
        return "it has `through_numpy=True`"
    if jit_is_tracing():
        return None
    try:
        arrays = capture(call.fn, call.named, set()).arrays
    except CompileError:  # It has no program either.
        return None
    tensors = [x for x in arrays if isinstance(x, Tensor)]
    try:
        if any(map(is_fake, tensors)):
            outline(call, tensors, tensors, plain_run(subject, _MOST_CALLS))
    except NoOutline as error:
        return str(error)
    return None
