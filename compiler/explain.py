"""`explain`: what a compiled function's loops became."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import torch

from loopgrad.compiler.compiled import Compiled, compile
from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.errors import start_of
from loopgrad.compiler.guards.state import State
from loopgrad.interop.naming import public
from loopgrad.interop.specs import Spec

_MOST_NOTES_PER_LINE = 6


@dataclass(frozen=True, repr=False)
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

    `fn` may be compiled or plain, or a layer. Nothing is run, so no argument is written to.
    """
    fn = fn.forward if isinstance(fn, torch.nn.Module) else fn
    if isinstance(fn, MethodType):
        args = fn.__self__, *args
        fn = fn.__func__
    compiled = fn if isinstance(fn, Compiled) else compile(fn)
    plan, state = compiled.plan(args, kwargs)
    if plan.error is not None:
        raise plan.error
    emitted, text = plan.emitted, _report(plan, state)
    if objection := compiled.why_plain(args, kwargs):
        text += f"\nThese calls run as plain Python, because {objection}"
    with jax.enable_x64(emitted.has_64_bits or jax.enable_x64.value):
        avals = [
            Spec(state.described[p].shape, state.described[p].dtype).aval() for p in emitted.inputs
        ]
        extras = [jnp.from_dlpack(extra) for extra in emitted.extras]
        function = jax.jit(lambda *arrays: emitted.executable.function(*arrays, *extras))
        stablehlo = function.lower(*avals).as_text()
    print(text)
    return Explanation(text, function, tuple(state.paths[p] for p in emitted.inputs), stablehlo)


def _report(plan: Plan, state: State) -> str:
    by_line: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    cuts = [
        (site, "the gradient is cut here; through_numpy=True would keep it") for site in plan.cuts
    ]
    for site, note in (*plan.loops, *plan.emitted.notes, *cuts):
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
    lines += [
        f"New values in `{state.paths[p]}` are traced again, because indices or branches read them."
        for p in plan.steering
    ]
    return "\n".join(lines)
