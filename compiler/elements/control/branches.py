"""An `if` on traced floats that runs both of its sides under masks, so that no data steers.

Under a mask a write keeps the old value where the mask is off, and `sparing` keeps what was
computed there out of the gradient. Whatever a mask cannot hide restarts the trace with a real
branch.
"""

import math
from typing import Any

import torch

from loopgrad.compiler.elements.ir.log import BRANCH
from loopgrad.compiler.elements.operations import arithmetic
from loopgrad.compiler.elements.operations.standins import like_proxy, proxies_in
from loopgrad.compiler.elements.source.exits import FLAG
from loopgrad.compiler.elements.tracing.frames import Mask, Unmasked
from loopgrad.compiler.elements.tracing.lanes import Lanes
from loopgrad.compiler.elements.tracing.lifting import lift
from loopgrad.compiler.elements.tracing.memory import Access, Storage
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedFloat, TracedScalar, TracedTensor
from loopgrad.compiler.elements.tracing.stack import has_iterator_in_reach, user_frame
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.errors import Site
from loopgrad.interop.python_internals import frame_at
from loopgrad.interop.torch_internals import without_torch_function

UNSET = object()  # in place of a variable that has no value, or one that depends on the side


class Flag(TracedTensor):
    """Whether a loop has not yet met its `break`."""

    __slots__ = ()


class Branch:
    """One execution of an `if` that assigns the variables in `names`."""

    is_masked = False

    def __init__(self, tracer: Tracer, names: tuple[str, ...]) -> None:
        self._tracer, frame = tracer, frame_at(1)
        self._site, self._names = Site(frame.f_code, frame.f_lasti), names
        self._held: list[Any] = []  # Each says that no part so far has cut the test short.

    def hold(self, part: Any, decisive: bool) -> Any:
        """A part of the test. If it is traced, the test goes on as if it had not decided it."""
        if not isinstance(part, TracedTensor | torch.Tensor):
            return part
        tracer, part = self._tracer, lift(self._tracer, part)
        with without_torch_function():
            if not self._can_mask(part):
                if isinstance(part, Flag):
                    raise Unmasked(tracer.nest.last_masked())
                return part
            passes = part.reshape(()) if part.ndim else part
            passes = passes == 0 if decisive else passes != 0
            self._held.append(passes & self._held[-1] if self._held else passes)
            tracer.nest.masked[self._site] = frozenset(self._names)
            self._open(self._held[-1], replace=len(self._held) > 1)
        return not decisive

    def decide(self, outcome: bool, short_circuit: bool) -> None:
        self._outcome = outcome
        if self._held:
            self._tracer.nest.masks.pop()
        if self._held and outcome != short_circuit:
            with without_torch_function():
                self._sides = {outcome: self._held[-1], not outcome: ~self._held[-1]}
            self.is_masked, self._before = True, self._variables()

    def takes(self, side: bool) -> bool:
        """Whether to run the body, or the `else`."""
        if not self.is_masked:
            return side == self._outcome
        with without_torch_function():
            self._open(self._sides[side], replace=False)
        return True

    def restore(self) -> list[Any]:
        """The variables for the `else`, once the body has run."""
        self._tracer.nest.masks.pop()
        self._after = self._variables()
        return self._before

    def merge(self) -> list[Any]:
        """The variables after the `if`."""
        self._tracer.nest.masks.pop()
        with without_torch_function():
            return [*map(self._merged, self._names, self._after, self._variables())]

    def _can_mask(self, part: TracedTensor) -> bool:
        tracer = self._tracer
        if tracer.through_numpy or self._site in tracer.choices.branching:
            return False
        if math.prod(part.shape) != 1:
            return False
        if has_iterator_in_reach():
            return False
        return isinstance(part, Flag) or tracer.host.may_read_floats(
            tracer.heap.read(part.region)[0]
        )

    def _open(self, condition: Any, replace: bool) -> None:
        masks = self._tracer.nest.masks
        if replace:
            masks.pop()
        if masks:
            condition = condition & TracedTensor(masks[-1].condition)
        masks.append(Mask(self._site, condition.region))

    def _variables(self) -> list[Any]:
        values = user_frame().f_locals
        return [values.get(name, UNSET) for name in self._names]

    def _merged(self, name: str, a: Any, b: Any) -> Any:
        if a is b or (type(a) is type(b) and type(a) in (int, float) and repr(a) == repr(b)):
            return a
        side = self._sides[True]
        if name.startswith(FLAG) and {type(a), type(b)} <= {bool, Flag}:
            a, b = (TracedTensor(x.region) if isinstance(x, Flag) else x for x in (a, b))
            return Flag(
                arithmetic.pointwise(self._tracer, BRANCH, like_proxy(side), side, a, b).region
            )
        a, b = lift(self._tracer, a), lift(self._tracer, b)
        return select(self._tracer, side, a, b, self._site) if can_select(a, b) else UNSET


def can_select(*pair: Any) -> bool:
    """Whether one proxy can stand for either of two values. A number becomes a tensor."""
    traced = [x for x in pair if isinstance(x, Proxy)]
    kinds = {x.kind if isinstance(x, Lanes) else type(x) for x in pair if not isinstance(x, Proxy)}
    outlines = {(type(x), x.region.shape, x.region.storage.dtype, x.device) for x in traced}
    if len(outlines) != 1 or not kinds <= {int, float}:
        return False
    ((_, shape, dtype, _),) = outlines
    return not kinds or (math.prod(shape) == 1 and dtype.is_floating_point)


def select(tracer: Tracer, condition: Proxy, a: Any, b: Any, site: Site | None) -> Any:
    """`a if condition else b`, as a copy. If a write could make that show, `site` must branch."""
    traced = proxies_in((a, b))
    like = like_proxy(traced[0])
    like = arithmetic.shaped(like, like.shape)
    result = arithmetic.pointwise(tracer, BRANCH, like, condition, a, b, compute=like.dtype)
    if isinstance(result, TracedFloat | TracedScalar):
        return result
    if all(x.region.access is Access.CUT for x in traced):
        result.region = result.region._replace(access=Access.CUT)
    copy = result.region.storage

    def watch(storage: Storage) -> None:
        if storage.writes or storage.is_stale:
            raise Unmasked(site)

    copy.watcher = watch
    copy.sources = [x.region.storage for x in traced]
    for source in copy.sources:
        source.copies.append(copy)
    return result
