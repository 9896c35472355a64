"""`explain`: what a compiled function's loops became."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import torch

from loopgrad.compiler.compiled import Compiled, compile
from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.errors import Site, start_of
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.recorded.ir import Call
from loopgrad.compiler.recorded.lower.graphs import scan
from loopgrad.compiler.recorded.lower.kernels import specs_of
from loopgrad.compiler.recorded.plan import Plan as RecordedPlan
from loopgrad.compiler.recorded.primitives import Loop, size_of
from loopgrad.compiler.scans.staged import without_kernels
from loopgrad.interop.naming import public
from loopgrad.interop.specs import Spec

_MOST_NOTES_PER_LINE = 6


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The report, the JAX function of the arrays named in `inputs`, and its StableHLO."""

    text: str
    function: Callable[..., list[jax.Array]]
    inputs: tuple[str, ...]
    stablehlo: str

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Explanation of a JAX function of {self.inputs}>"


@public
def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Print, by source line, what each loop of `fn` becomes for these arguments, and why.

    `fn` may be compiled or plain, or a layer. It is run on stand-ins or copies, so nothing changes.
    """
    fn = fn.forward if isinstance(fn, torch.nn.Module) else fn
    if isinstance(fn, MethodType):
        args = fn.__self__, *args
        fn = fn.__func__
    compiled = fn if isinstance(fn, Compiled) else compile(fn)
    plan, state, objection = compiled.any_plan(args, kwargs)
    found = _of_trace(plan, state) if isinstance(plan, Plan) else _of_recording(plan, state)
    if objection:
        text = f"{found.text}\nThese calls run as plain Python, because {objection}"
        found = dataclasses.replace(found, text=text)
    print(found.text)
    return found


def _of_recording(plan: RecordedPlan, state: State) -> Explanation:
    """Its function is the loop that stands for the most calls."""
    notes = [note for call in plan.loops for note in _loop_notes(call)]
    notes += [(note.site, f"this loop stays in torch, because {note.cause}") for note in plan.notes]
    lines = _by_line(notes, state)
    rest = len(plan.graph.calls) - len(plan.loops)
    lines.append(
        f"It was recorded: {plan.calls:,} torch calls, of which {rest:,} are left in torch."
    )
    if plan.path:
        lines.append("It is recorded again for data that leads its branches another way.")
    loops = [call.op for call in plan.loops if isinstance(call.op, Loop)]
    loop = max(loops, key=lambda x: x.length * size_of(x.body), default=None)
    if loop is None:
        return Explanation("\n".join(lines), lambda: [], (), "")
    specs = specs_of(loop)
    kinds = ["constant"] * loop.constants + ["carry"] * loop.carries + ["rows"] * len(specs)
    function = jax.jit(lambda *arrays: scan(loop, arrays)[:-1])
    with jax.enable_x64(True):
        stablehlo = function.lower(*[spec.aval() for spec in specs]).as_text()
    names = tuple(f"{kind} {list(x.shape)}" for kind, x in zip(kinds, specs, strict=False))
    return Explanation("\n".join(lines), function, names, stablehlo)


def _loop_notes(call: Call) -> list[tuple[Site | None, str]]:
    if not isinstance(loop := call.op, Loop):
        return []
    shapes = ", ".join(str(list(x.shape)) for x in loop.body.outputs[: min(4, loop.carries)])
    carried = f", carrying {shapes}{' and more' * (loop.carries > 4)}" * bool(shapes)
    note = f"a scan of {loop.length:,} iterations, of {len(loop.body.calls):,} calls each{carried}"
    return [(call.site, note), *[x for inner in loop.body.calls for x in _loop_notes(inner)]]


def _of_trace(plan: Plan, state: State) -> Explanation:
    if plan.error is not None:
        raise plan.error
    emitted, text = plan.emitted, _report(plan, state)
    with jax.enable_x64(emitted.has_64_bits or jax.enable_x64.value):
        avals = [
            Spec(state.described[p].shape, state.described[p].dtype).aval() for p in emitted.inputs
        ]
        extras = [jnp.from_dlpack(extra) for extra in emitted.extras]
        function = jax.jit(lambda *arrays: emitted.executable.function(*arrays, *extras))
        with without_kernels():  # A function of its own, since JAX would keep this form of it.
            stablehlo = jax.jit(lambda *arrays: function(*arrays)).lower(*avals).as_text()
    return Explanation(text, function, tuple(state.paths[p] for p in emitted.inputs), stablehlo)


def _report(plan: Plan, state: State) -> str:
    cuts = [
        (site, "the gradient is cut here; through_numpy=True would keep it") for site in plan.cuts
    ]
    lines = _by_line((*plan.loops, *plan.emitted.notes, *cuts), state)
    lines += [
        f"New values in `{state.paths[p]}` are traced again, because indices or branches read them."
        for p in plan.steering
    ]
    if plan.steering and plan.not_vectorised:
        lines.append(f"It is not vectorised, because {plan.not_vectorised}")
    return "\n".join(lines)


def _by_line(found: Iterable[tuple[Site | None, str]], state: State) -> list[str]:
    by_line: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for site, note in found:
        site = site or start_of(state.fn)
        by_line[site.code.co_filename, site.line, site.text].append(note)
    lines = []
    for (file, line, source), notes in sorted(by_line.items()):
        distinct = list(dict.fromkeys(notes))
        lines += [
            f"{file}:{line}: {source}",
            *(f"    {n}" for n in distinct[:_MOST_NOTES_PER_LINE]),
        ]
        if len(distinct) > _MOST_NOTES_PER_LINE:
            lines.append(f"    and {len(distinct) - _MOST_NOTES_PER_LINE} more steps")
    return lines
