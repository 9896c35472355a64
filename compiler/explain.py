"""`explain`: what a compiled function's loops became."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import jax
import torch

from loopgrad.compiler.choice.assessment import has_lost
from loopgrad.compiler.compiled import Compiled, compile
from loopgrad.compiler.errors import CompileError, Raises, Site
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.lifting.loops import Loops
from loopgrad.compiler.runtime.plan import Plan
from loopgrad.interop.naming import public
from loopgrad.ops.fused.linking import without_kernels

_MOST_NOTES_PER_LINE = 6


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The report, the JAX function of the arrays named in `inputs`, its StableHLO, and our IR."""

    text: str
    function: Callable[..., list[jax.Array]]
    inputs: tuple[str, ...]
    stablehlo: str
    ir: str

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Explanation of a JAX function of {self.inputs}>"


@public
def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Print, by source line, what each loop of `fn` becomes for these arguments, and why.

    `fn` may be compiled or plain, or a layer. It is run on stand-ins or copies, so nothing changes.
    If the code around its loops cannot be run so, as when it prints, the report is of the loops
    that its earlier calls have compiled.
    """
    fn = fn.forward if isinstance(fn, torch.nn.Module) else fn
    if isinstance(fn, MethodType):
        args = fn.__self__, *args
        fn = fn.__func__
    compiled = fn if isinstance(fn, Compiled) else compile(fn)
    loops, call = compiled.loops, Invocation(compiled.py_func, args, kwargs)
    try:
        plans = [loops.whole().plan(call)[0]]
    except Raises as raises:
        raise raises.__cause__ or raises from None
    except CompileError:
        variants = filter(None, (judge.variants.latest for judge in loops.judges.values()))
        if not (plans := [variant.plans[0] for variant in variants if variant.plans]):
            raise
    found = _explanation(plans, [*_objections(loops)])
    print(found.text)
    return found


def _explanation(plans: list[Plan], objections: list[str]) -> Explanation:
    notes = [note for plan in plans for note in plan.program.notes()]
    cut = "the gradient is cut here; through_numpy=True would keep it"
    notes += [(site, cut) for plan in plans for site in plan.cuts]
    lines = _by_line((site, note) for site, note in notes if site is not None)
    lines += [f"It is {note}." for site, note in notes if site is None]
    function, names, inputs, has_64_bits = max(plans, key=lambda x: x.size.steps).program.in_jax()
    with jax.enable_x64(has_64_bits or jax.enable_x64.value), without_kernels():
        # A function of its own, since JAX would keep this form of it.
        lowered = jax.jit(lambda *arrays: function(*arrays)).lower(*(x.aval() for x in inputs))
    ir = "\n\n".join(str(plan.program) for plan in plans)
    return Explanation("\n".join(lines + objections), function, names, lowered.as_text(), ir)


def _objections(loops: Loops) -> Iterable[str]:
    """What each loop's latest call has found against compiling it."""
    for judge in loops.judges.values():
        if (variant := judge.variants.latest) is not None and has_lost(variant):
            name, why = judge.subject.name, variant.why_slower
            yield f"A loop in `{name}` runs as plain Python, because {why}"


def _by_line(notes: Iterable[tuple[Site, str]]) -> list[str]:
    by_line: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for site, note in notes:
        by_line[site.code.co_filename, site.line, site.text].append(note)
    lines = []
    for (file, line, source), found in sorted(by_line.items()):
        distinct = list(dict.fromkeys(found))
        lines += [
            f"{file}:{line}: {source}",
            *(f"    {n}" for n in distinct[:_MOST_NOTES_PER_LINE]),
        ]
        if len(distinct) > _MOST_NOTES_PER_LINE:
            lines.append(f"    and {len(distinct) - _MOST_NOTES_PER_LINE} more steps")
    return lines
