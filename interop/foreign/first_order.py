"""Code that autograd cannot see into, as a torch op with a first derivative and no other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.arguments import check_tensor

# From the outputs' cotangents (None where unused), and which inputs are wanted, to their gradients.
Pullback = Callable[[Sequence[Tensor | None], Sequence[bool]], Sequence[Tensor | None]]
Forward = Callable[[Sequence[Tensor]], tuple[Sequence[Tensor], Pullback]]


@dataclass
class _Job:
    """One call. Under `vmap` it has a part for each sample."""

    name: str
    run: Forward
    pullback: Pullback | None = None
    parts: list["_Job"] = field(default_factory=list)


def check_inputs(name: str, tensors: dict[str, Any]) -> None:
    """Raise for the first of the named arrays that the op called `name` cannot take."""
    for argument, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"`{argument}` is a JAX array, but {name} was to be called on torch tensors. "
                "Pass one framework's arrays: torch.from_dlpack converts without a copy."
            )
        check_tensor(argument, tensor)
        if tensor.is_complex():
            raise TypeError(f"`{argument}` is {tensor.dtype}. Pass torch.view_as_real of it.")
        if internals.jit_is_tracing():
            raise RuntimeError(
                f"torch.jit.trace would keep this one result of {name} as a constant. Call it "
                "outside the traced module."
            )
        if tensor.is_meta or internals.is_fake(tensor):
            raise ValueError(
                f"`{argument}` has no values, as on the meta device or under torch.export, but "
                f"{name} needs them. Call it on real tensors, outside the exported module."
            )


def apply(name: str, run: Forward, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Call `run` as a differentiable op."""
    return _Forward.apply(_Job(name, run), *tensors)[1:]


def _refuse(name: str, what: str) -> NoReturn:
    raise RuntimeError(
        f"{name} gives first derivatives in reverse mode only, but this needs {what}. "
        "Write that part in torch, or in JAX under lg.from_jax."
    )


class _Forward(torch.autograd.Function):
    """Its first output is an empty anchor, which ties a gradient to the inputs' history.

    Without that tie, a second derivative would leave this op out in silence.
    """

    @staticmethod
    def forward(job: _Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, job.pullback = job.run([tensor.detach() for tensor in tensors])
        return torch.empty(0, device="cpu"), *outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.job = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y in output if not y.is_floating_point()))
        ctx.save_for_backward(output[0])

    @staticmethod
    def backward(ctx: Any, _: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        edges = zip(ctx.needs_input_grad[1:], ctx.next_functions, strict=True)
        wanted = tuple(needs and internals.engine_wants(node) for needs, (node, _) in edges)
        if True not in wanted or all(g is None for g in cotangents):
            return (None,) * (1 + len(wanted))
        (anchor,) = ctx.saved_tensors
        gradients = iter(_backward(ctx.job, wanted, anchor, *cotangents))
        if not internals.keeps_graph():  # A loss that is kept for a log must not keep the tape.
            ctx.job = None
        return None, *(next(gradients) if needs else None for needs in wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse(ctx.job.name, "forward mode")

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], job: _Job, *tensors: Tensor) -> Any:
        job.parts = [_Job(job.name, job.run) for _ in range(info.batch_size)]
        return _each(_Forward, [(part,) for part in job.parts], tensors, in_dims[1:])


class _Backward(torch.autograd.Function):
    """Arguments: the job, which inputs are wanted, the anchor, and the cotangents."""

    @staticmethod
    def forward(job: _Job, wanted: tuple[bool, ...], _: Tensor, *cotangents: Any) -> Any:
        assert job.pullback is not None
        given = [None if g is None else g.detach().to_dense() for g in cotangents]
        return tuple(
            g for g, needs in zip(job.pullback(given, wanted), wanted, strict=True) if needs
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.name = inputs[0].name

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        _refuse(ctx.name, "a second derivative")

    jvp = backward

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], job: _Job, wanted: Any, *tensors: Any) -> Any:
        jobs = [job] * info.batch_size if in_dims[2] is None else job.parts
        return _each(_Backward, [(part, wanted) for part in jobs], tensors, in_dims[2:])


def _backward(job: _Job, wanted: tuple[bool, ...], *tensors: Any) -> tuple[Tensor, ...]:
    if not internals.has_legacy_batch(tensors):
        return _Backward.apply(job, wanted, *tensors)

    def run(axes: tuple[int | None, ...], plain: list[Any]) -> tuple[Tensor, ...]:
        return _each(_Backward, [(job, wanted)] * len(plain[axes.index(0)]), plain, axes)[0]

    return internals.over_legacy_batch(run, tensors)


def _each(function: Any, heads: list[Any], tensors: Sequence[Any], axes: Sequence[Any]) -> Any:
    """A `vmap` rule that applies `function` to one sample after another."""
    if not heads:
        raise ValueError("The batch is empty, so foreign code cannot give the result's shape.")
    pairs = list(zip(tensors, axes, strict=True))
    results = [
        function.apply(*head, *(x if axis is None else x.select(axis, i) for x, axis in pairs))
        for i, head in enumerate(heads)
    ]
    outputs = tuple(map(torch.stack, zip(*results, strict=True)))
    return outputs, (0,) * len(outputs)
