"""Everything that a call needs once its function has been traced. It holds no tensor."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from loopgrad.compiler.elements.admission.caches import CachedCall
from loopgrad.compiler.elements.control.attempts import Trace
from loopgrad.compiler.elements.ir.ids import CUT
from loopgrad.compiler.elements.lower.emit import Emitted, Family, Output, emit
from loopgrad.compiler.elements.schedule import graph
from loopgrad.compiler.elements.schedule.reach import is_steep, partly_reached, sources_of
from loopgrad.compiler.elements.schedule.stages import schedule
from loopgrad.compiler.elements.stages import Stage
from loopgrad.compiler.elements.tracing import memory
from loopgrad.compiler.elements.tracing.heap import BYPASS
from loopgrad.compiler.elements.tracing.memory import Access, Grad, View
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedTensor
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.errors import CompileError, Site, refusal
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.template import Template
from loopgrad.interop.bridge.op import is_concrete
from loopgrad.interop.specs import dense_strides

_STEP_COST = 4  # A traced step takes about as long as this many eager ones.


class Fresh(NamedTuple):
    """A result that is one of the function's outputs."""

    output: int
    cls: type[Proxy]
    device: torch.device
    has_gradient: bool


class Alias(NamedTuple):
    """A result that is one of the caller's tensors, or a view of one."""

    position: int
    view: tuple[tuple[int, ...], tuple[int, ...], int] | None  # shape, strides and offset
    detached: bool


class Part(NamedTuple):
    """A result that is a view of another result."""

    result: int
    view: tuple[tuple[int, ...], tuple[int, ...], int]
    detached: bool


class Effort(NamedTuple):
    """Reads, writes and iterations: the trace's, and the plain function's."""

    steps: int
    eager_steps: int
    values: int

    @property
    def is_slow_to_trace(self) -> bool:
        return self.steps > self.eager_steps // _STEP_COST


class Write(NamedTuple):
    """An output that is copied into one of the caller's tensors."""

    output: int
    position: int
    has_gradient: bool
    kept: np.ndarray | None  # which of its old elements are still used, if any
    linked: np.ndarray  # which of its new elements may have a gradient from this call
    is_unversioned: bool  # It goes through `.data`, so a backward pass does not notice it.


@dataclass(frozen=True)
class Plan:
    emitted: Emitted
    template: Template
    results: list[Fresh | Alias | Part]  # one for each of the template's holes, and then bases
    writes: list[Write]
    checks: list[tuple[int, Exception]]  # raise if the output has a true element
    error: Exception | None
    touched: list[int]  # the positions of all the arrays that the function used
    steering: dict[int, bytes]  # the values that this plan is valid for
    cuts: list[Site]  # where a gradient that reaches the outputs was lost to NumPy or Python
    loops: list[tuple[Site, str]]
    lookups: list[CachedCall]  # the answers of cached helpers that it is valid for
    changed: dict[int, tuple[Any, ...] | None]  # as in `Trace`
    is_steered_by_arguments: bool
    reads_unset: bool  # A result depends on what `empty` holds, which here is zero.
    coarsest: torch.dtype  # of the floats that it computes
    effort: Effort
    stages: list[Stage]
    uses: list[int]  # the outputs that say which branches were taken
    optional: list[int]  # the positions of the inputs that only such branches use
    may_surprise: bool  # Some op could turn a last digit into NaN or an infinity.
    is_right_with: dict[Hashable, bool] = field(default_factory=dict)  # by surprise
    roundable: Collection[int] = ()  # the inputs that decide no index or branch
    not_vectorised: str = ""  # why

    @property
    def program(self) -> Callable[..., list[jax.Array]]:
        """What plans that differ only in their tables have in common."""
        return self.emitted.executable.function

    def unused(self, flags: list[torch.Tensor]) -> Collection[int]:
        """The optional inputs that a call has not used, from its outputs in `uses`."""
        pairs = zip(self.optional, _any_of_each(flags), strict=True)
        return [position for position, is_used in pairs if not is_used]

    def is_own_check(self, error: Exception) -> bool:
        return any(repr(error) == repr(raised) for _, raised in self.checks)

    def failure(self, outputs: list[Any], state: State) -> Exception | None:
        """What a call must raise, by its program's outputs."""
        verdicts = _any_of_each([outputs[output] for output, _ in self.checks])
        for (_, error), has_failed in zip(self.checks, verdicts, strict=True):
            # An error that the function would catch changes its result, so it is not passed over.
            if isinstance(error, CompileError) if has_failed is None else has_failed:
                return copy.copy(error)
        return None


def _any_of_each(flags: list[Any]) -> list[bool | None]:
    """None where there are no values to read. A card is waited for once."""
    readable = [
        is_concrete(x) if isinstance(x, torch.Tensor) else not isinstance(x, jax.core.Tracer)
        for x in flags
    ]
    if flags and all(readable) and getattr(flags[0], "is_cuda", False):
        return torch.stack([x.any() for x in flags]).tolist()
    return [bool(x.any()) if is_read else None for x, is_read in zip(flags, readable, strict=True)]


def make_plan(traced: Trace, family: Family, is_steered_by_arguments: bool) -> Plan:
    """Schedule and lower a trace."""
    tracer, state = traced.tracer, traced.tracer.state
    tables: list[np.ndarray] = []
    outputs: list[Output] = []

    def output(view: View) -> int:
        if view.storage.bypassed and view.access is Access.KEEP:
            raise refusal(BYPASS[0], tracer.heap.last_writes.get(view.storage), BYPASS[1])
        tables.append(memory.read(view, tracer.nest.root)[0, ...])
        tracer.heap.masked_reads[view.storage] = None
        outputs.append(Output(view.storage.dtype, tracer.heap.last_writes.get(view.storage)))
        return len(tables) - 1

    views = [x.region if isinstance(x, TracedTensor) else None for x in traced.proxies]
    bases = {} if state.has_jax_arrays else _overlapped_bases(views)
    parts = {} if state.has_jax_arrays else _parts([*views, *bases.values()])
    results = [
        _alias(x, tracer)
        or parts.get(i)
        or Fresh(output(x.region), type(x), x.device, x.region.grad is Grad.LIVE)
        for i, x in enumerate(traced.proxies)
    ]
    for i, base in bases.items():
        device = traced.proxies[i].device
        results.append(Fresh(output(base), TracedTensor, device, base.grad is Grad.LIVE))
    written = {p: view for p, view in tracer.inputs.views.items() if view.storage.writes}
    for position in [p for p in written if state.described[p].is_jax]:
        view = written.pop(position)
        if not any(x.region.storage is view.storage for x in traced.proxies):
            cause = f"`{state.paths[position]}` is written to, but a JAX array cannot change"
            raise refusal(
                cause, tracer.heap.last_writes.get(view.storage), "Return it from the function."
            )
    copies = {position: output(view) for position, view in written.items()}

    checks: dict[str, tuple[list[np.ndarray], Exception]] = {}
    for frame, ids, error in tracer.findings.checks:
        checks.setdefault(repr(error), ([], error))[0].append(ids[frame.finished()].ravel())
    flags = [(len(tables) + i, error) for i, (_, error) in enumerate(checks.values())]
    tables += [np.concatenate(ids) for ids, _ in checks.values()]
    masked = {
        p: np.concatenate([ids[frame.finished()].ravel() for frame, ids in reads])
        for p, view in tracer.inputs.views.items()
        if (reads := tracer.heap.masked_reads.get(view.storage)) and not view.storage.writes
    }
    uses = [*range(len(tables), len(tables) + len(masked))]
    tables += masked.values()
    outputs += [Output(torch.bool, None)] * (len(checks) + len(masked))

    flow = graph.build(tracer.journal.log, tables)
    tracer.limits.budget.check()
    is_needed = copies or tracer.findings.cuts or tracer.journal.unset
    used, used_cut = flow.usage() if is_needed else (np.zeros(0, bool),) * 2
    writes = []
    for position, index in copies.items():
        ids, original = flow.outputs[index], tracer.inputs.ids[position]
        kept = used[original]
        linked = (ids != original) & (ids > 0) & (ids < CUT)
        has_gradient = written[position].grad is Grad.LIVE
        is_unversioned = written[position].storage in tracer.findings.by_data and not has_gradient
        kept = kept if kept.any() else None
        writes.append(Write(index, position, has_gradient, kept, linked, is_unversioned))
    overwritten = {write.position for write in writes if write.kept is None}
    inputs = [position for position in sorted(tracer.inputs.views) if position not in overwritten]
    lost = (
        s for s, cut in tracer.findings.cuts if s and used_cut[flow.resolve(cut.ids) & ~CUT].any()
    )
    differentiable = [p for p in inputs if state.described[p].differentiable]
    family.spared |= partly_reached(flow, [x.dtype for x in outputs], differentiable)
    sources = [{*map(inputs.index, found)} for found in sources_of(flow, differentiable)]
    program = schedule(flow, family.sizes)
    tracer.limits.budget.check()
    floats = {op.dtype for op in flow.batches} | {x.dtype for x in outputs} | {torch.float64}
    emitted = emit(program, outputs, inputs, family)
    return Plan(
        emitted=emitted,
        stages=[Stage(emitted.executable.function, range(len(outputs)), sources)],
        uses=uses,
        may_surprise=any(map(is_steep, flow.batches)),
        optional=[*masked],
        template=traced.template,
        results=results,
        writes=writes,
        checks=flags,
        error=traced.error,
        touched=sorted(tracer.inputs.views),
        steering={position: state.bytes_of(position) or b"" for position in tracer.inputs.steering},
        cuts=list(dict.fromkeys(lost)),
        loops=[(site, _how_traced(tracer, site)) for site in tracer.nest.iterations],
        lookups=[lookup for lookup, *_ in tracer.findings.lookups.values()],
        changed=traced.changed,
        is_steered_by_arguments=is_steered_by_arguments,
        reads_unset=any(used[ids].any() for ids in tracer.journal.unset.values()),
        coarsest=max((d for d in floats if d.is_floating_point), key=lambda d: torch.finfo(d).eps),
        effort=Effort(tracer.limits.steps, tracer.limits.eager_steps, tracer.journal.log.size),
    )


def _is_whole(view: View) -> bool:
    is_dense = view.access is Access.KEEP and view.strides == dense_strides(view.shape)
    return is_dense and math.prod(view.shape) == view.storage.ids.size > 0


def _overlapped_bases(views: list[View | None]) -> dict[int, View]:
    """The whole of each new tensor that is returned only in parts which overlap, by one of them."""
    groups = defaultdict(list)
    for i, view in enumerate(views):
        if view is not None and type(view.storage.origin) is not int:
            groups[view.storage].append((i, view))
    bases = {}
    for storage, group in groups.items():
        if len(group) > 1 and not any(_is_whole(view) for _, view in group):
            cells = (x.offset + memory.relative_cells(x.shape, x.strides) for _, x in group)
            if (np.bincount(np.concatenate([*map(np.unique, cells)])) > 1).any():
                bases[group[0][0]] = View(storage, 0, (storage.ids.size,), (1,))
    return bases


def _parts(views: list[View | None]) -> dict[int, Part]:
    """The tensors whose whole storage is another result, so that each sees the other's changes."""
    known = [(i, view) for i, view in enumerate(views) if view is not None]
    wholes = {view.storage: i for i, view in reversed(known) if _is_whole(view)}
    return {
        i: Part(whole, (view.shape, view.strides, int(view.offset)), view.access is Access.CUT)
        for i, view in known
        if (whole := wholes.get(view.storage, i)) != i and type(view.storage.origin) is not int
    }


def _alias(x: Proxy, tracer: Tracer) -> Alias | None:
    for position, whole in tracer.inputs.views.items():
        about = tracer.state.described[position]
        if whole.storage is x.region.storage and isinstance(x, TracedTensor) and not about.is_jax:
            detached = x.region.access is Access.CUT
            if x.region[1:4] == whole[1:4]:
                return Alias(position, None, detached)
            if not about.overlaps:
                return Alias(
                    position, (x.region.shape, x.region.strides, int(x.region.offset)), detached
                )
    return None


def _how_traced(tracer: Tracer, site: Site) -> str:
    count = f"{tracer.nest.iterations[site]:,} iterations, traced"
    if site in tracer.nest.as_lanes:
        return f"{count} all at once"
    reason = tracer.choices.refused.get(site)
    return f"{count} one by one" + (f", because {reason}" if reason else "")
