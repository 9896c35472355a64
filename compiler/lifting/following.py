"""Run one call of a compiled function as Python, follow its calls, and hand each loop to its judge.

No class, layer or function is changed. A call is followed by making it to a rewritten copy.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, cast

import torch
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from loopgrad.compiler.choice.judge import Judge
from loopgrad.compiler.choice.plain_runs import PlainRun
from loopgrad.compiler.choice.serving import Done
from loopgrad.compiler.errors import CompileError, Idle, Unfolded, warn_of_cuts
from loopgrad.compiler.guards.names import is_library
from loopgrad.compiler.guards.walk import has_hooks
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.lifting import detours
from loopgrad.compiler.lifting.loops import Loops
from loopgrad.compiler.lifting.outlining import Region, Unbound
from loopgrad.compiler.lifting.rewriting import HOME, RUN, Rewritten, rewritten
from loopgrad.compiler.modes import current_mode
from loopgrad.compiler.recorded.plan import FEWEST_CALLS
from loopgrad.compiler.source import with_code
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.op import is_transformed
from loopgrad.interop.python_internals import frame_at, has_loop

_MOST_FUNCTIONS = 4096

# By the id of a function's code: that code, which keeps the id its own, and what it has become.
_rewritten: dict[int, tuple[CodeType, Rewritten | None]] = {}
_originals: dict[int, int] = {}  # the id of that code, by the id of what it has become


def run_lifted(loops: Loops, call: Invocation) -> Any:
    """Make the call, with each loop that it reaches compiled if it can be and should be."""
    subject = loops.subject
    if current_mode() == "plain":
        if subject.through_numpy and torch.is_grad_enabled():
            loops.warn(
                f'`{subject.name}` runs as plain Python, because the mode is "plain". There '
                "`through_numpy` has no effect, so the gradient is cut wherever a tensor goes to "
                f"NumPy or Python\n{loops.start}\nLeave that mode before you train."
            )
        return call.run()
    run = Run(loops, None if loops.is_due_to_search(call) else loops.ways)
    # Under a transform and on JAX arrays, the code around the loops has to be compiled too.
    if is_transformed() or call.has_jax_arrays:
        return run.whole(loops.whole(), call)
    with run.observing(detours.check_stays) if subject.through_numpy else contextlib.nullcontext():
        try:
            result = run.callee(call.fn)(*call.args, **call.kwargs)
        except Exception as error:
            if not subject.through_numpy:
                detours.add_cure(error)
            raise
    if run.unfolded and not run.served:
        loops.report(*run.unfolded[0])
    return result


class Run:
    """One call of a compiled function, to which its rewritten code reports each call and region."""

    locals, unbound = locals, Unbound.VALUE

    def __init__(self, loops: Loops, ways: frozenset[int] | None) -> None:
        """It follows only the code with the ids in `ways`, or else all."""
        self.loops, self._ways = loops, ways
        self.served = 0  # the loops that have run compiled, or plain by choice, or been reported
        self.unfolded: list[tuple[str, CompileError]] = []  # They are reported if none is served.
        self.open: list[Hashable] = []  # the refused loops that are running
        self._is_judging = False

    def callee(self, fn: Any) -> Any:
        """What to call in the place of `fn`."""
        kind = type(fn)
        if kind is FunctionType:
            return self._function(fn, None)
        if kind is MethodType and type(fn.__func__) is FunctionType:
            followed = self._function(fn.__func__, fn.__self__)
            return fn if followed is fn.__func__ else MethodType(followed, fn.__self__)
        if kind is functools.partial:
            followed = self.callee(fn.func)
            return fn if followed is fn.func else kind(followed, *fn.args, **fn.keywords)
        call = kind.__call__
        if type(call) is not FunctionType or _is_leaf_layer(fn):
            return fn
        followed = self._function(call, fn)
        return fn if followed is call else MethodType(followed, fn)

    def _function(self, fn: FunctionType, owner: Any) -> Callable[..., Any]:
        module, code = fn.__globals__.get("__name__") or "", fn.__code__
        is_on_way = self._ways is None or id(code) in self._ways
        if not is_on_way and fn.__module__ != checkpoint.__module__:
            return fn
        is_users = not is_library(module)
        if not is_users:
            if inspect.unwrap(fn) in (inspect.unwrap(checkpoint), checkpoint_sequential):
                return functools.partial(self._checkpoint, fn)
            if isinstance(owner, torch.nn.RNNBase) and code.co_name == "forward":
                return self._as_whole(fn)  # Its loop is in C++.
            if not module.startswith((*internals.CALLING_MODULES, "contextlib")):
                return fn
        elif self.loops.subject.through_numpy and detours.holds_detour(fn, owner):
            return self._as_whole(fn, holds_detour=True)
        if id(code) not in _rewritten:
            if len(_rewritten) >= _MOST_FUNCTIONS:
                _rewritten.clear()
                _originals.clear()
            _rewritten[id(code)] = code, (new := rewritten(fn, lifts=is_users))
            _originals[id(new and new.code)] = id(code)
        if (found := _rewritten[id(code)][1]) is None:
            is_loop = code is self.loops.start.code or has_loop(code)
            is_recorded = is_users and is_loop and not inspect.isgeneratorfunction(fn)
            return self._as_whole(fn) if is_recorded else fn
        copy = fn
        if RUN in found.code.co_freevars:
            cells = {RUN: CellType(self), HOME: CellType((fn, found.regions))}
            copy = with_code(fn, found.code, cells)
            copy.__defaults__, copy.__kwdefaults__ = fn.__defaults__, fn.__kwdefaults__
        is_new = is_users and torch.is_grad_enabled() and code not in self.loops.weighed
        if is_new and detours.goes_through_numpy(code):
            self.loops.weighed.add(code)
            return functools.partial(self._reporting_cuts, copy)
        return copy

    def _checkpoint(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Torch calls its argument again in backward, where the same loops must be lifted."""
        if not args:
            return fn(**kwargs)
        first, *rest = args
        is_one = inspect.unwrap(fn) is not checkpoint_sequential
        return fn(self.callee(first) if is_one else [*map(self.callee, first)], *rest, **kwargs)

    def _as_whole(self, fn: FunctionType, holds_detour: bool = False) -> Callable[..., Any]:
        has_caller = fn.__code__ is not self.loops.start.code
        about = {"name": fn.__qualname__, "holds_detour": holds_detour, "has_caller": has_caller}
        judge = self.loops.judge(fn.__code__, **about)
        return lambda *args, **kwargs: self.whole(judge, Invocation(fn, args, kwargs))

    def whole(self, judge: Judge, call: Invocation) -> Any:
        """Make a call that is compiled as one unit."""
        is_own = not judge.subject.has_caller
        with self._entry(judge, judge, call, is_own, is_whole=is_own) as entry:
            return entry.result() if entry.is_done else call.run()

    def enter(
        self, home: tuple[FunctionType, list[Region]], number: int, variables: dict[str, Any]
    ) -> "Entry":
        """At the start of a region, which is run at once if it is compiled."""
        fn, region = home[0], home[1][number]
        is_python = region in self.open or region.stays_python(fn, variables)
        call = None if is_python else region.invocation(fn, variables)
        variables.clear()  # Before Python 3.13, the frame would keep its tensors alive.
        if call is None:
            return Entry(self, descends=True)
        is_own = fn.__code__ is self.loops.start.code
        judge = self.loops.judge(
            region, name=fn.__qualname__, holds_detour=False, has_caller=not is_own,
            is_in_try=region.is_in_try, is_written_after=region.is_written_after,
        )  # fmt: skip
        return self._entry(region, judge, call, is_own, is_own and region.is_whole)

    def _entry(
        self, key: Hashable, judge: Judge, call: Invocation, is_own: bool, is_whole: bool
    ) -> "Entry":
        """`is_own`: the loop stands in the compiled function. `is_whole`: it is all of that."""
        self._is_judging = True
        try:
            answer = judge.call(call, may_be_rare=bool(self.open) and not judge.subject.strict)
        finally:
            self._is_judging = False
        if self._ways is None and judge.is_promising:
            self._note_way(judge, call.fn)
        if isinstance(answer, Done) or answer.refusal is None:
            self.served += 1
            return Entry(self, answer, descends=judge.subject.through_numpy)
        if isinstance(answer.refusal, Idle):
            return Entry(self, answer)
        if (
            judge.subject.strict
            and is_own
            and (is_whole or not isinstance(answer.refusal, Unfolded))
        ):
            self.loops.report(judge.subject.name, answer.refusal)
        least = 1 if is_own or judge.subject.strict else FEWEST_CALLS
        least = 0 if is_whole and call.has_jax_arrays else least
        return RefusedEntry(self, answer, key, judge.subject.name, least)

    def _note_way(self, judge: Judge, fn: Callable[..., Any]) -> None:
        """Of the followed functions that are running, which have led to a loop."""
        found, frame = {id(getattr(fn, "__code__", None))}, cast(FrameType | None, frame_at())
        while frame is not None:
            found.add(_originals.get(id(frame.f_code), 0))
            frame = frame.f_back
        self.loops.note_way(judge, found)

    def observing(self, notice: Callable[[str, Any], None]) -> detours.Observer:
        """The mode that shows `notice` each torch call of the plain Python."""
        return detours.Observer(lambda *call: None if self._is_judging else notice(*call))

    def _reporting_cuts(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.observing((cuts := detours.Cuts()).notice):
            result = fn(*args, **kwargs)
        if sites := cuts.that_reach(result):
            warn_of_cuts(sites)
        return result


def _is_leaf_layer(x: Any) -> bool:
    """Whether it is one of torch's own layers, with no loop and no call of the user's code."""
    if not isinstance(x, torch.nn.Module) or not is_library(type(x).__module__):
        return False
    has_more = internals.sublayers_of(x) or "forward" in vars(x) or has_hooks(x)
    return not (has_more or isinstance(x, torch.nn.RNNBase))


class Entry:
    """How a region is run: it `is_done`, or else its Python runs, and `descends` or not."""

    def __init__(
        self, run: Run, answer: Done | PlainRun | None = None, descends: bool = False
    ) -> None:
        self._run, self._answer, self.descends = run, answer, descends
        self.is_done = isinstance(answer, Done)

    def result(self) -> Any:
        answer, self._answer = self._answer, None
        assert isinstance(answer, Done)
        return answer.result

    def __enter__(self) -> "Entry":
        if isinstance(self._answer, PlainRun):
            self._answer.__enter__()
        return self

    def __exit__(self, *raised: Any) -> None:
        if isinstance(self._answer, PlainRun):
            self._answer.__exit__(*raised)


class RefusedEntry(Entry):
    """Libraries often loop over settings, so it is reported only after `least` torch calls."""

    def __init__(self, run: Run, answer: PlainRun, key: Hashable, name: str, least: int) -> None:
        super().__init__(run, answer, descends=True)
        assert answer.refusal is not None
        self._key, self._name, self._refusal = key, name, answer.refusal
        self._calls, self._least = 0, least
        self._verdict = key, str(self._refusal)
        self._observer = (
            None if self._verdict in run.loops.weighed else detours.Observer(self._count)
        )

    def _count(self, *_: Any) -> None:
        self._calls += 1
        if self._run.loops.subject.strict and not isinstance(self._refusal, Unfolded):
            self._run.loops.report(self._name, self._refusal)

    def __enter__(self) -> Entry:
        self._served = self._run.served
        self._run.open.append(self._key)
        if self._observer is not None:
            self._observer.__enter__()
        return super().__enter__()

    def __exit__(self, kind: Any, *more: Any) -> None:
        run = self._run
        run.open.pop()
        if self._observer is not None:
            self._observer.__exit__(kind, *more)
        super().__exit__(kind, *more)
        if kind is not None or self._observer is None:
            return
        is_worth_telling = self._calls >= self._least and run.served == self._served
        if not (is_worth_telling and run.loops.subject.strict):
            run.loops.weighed.add(self._verdict)
        if is_worth_telling and isinstance(self._refusal, Unfolded):
            run.unfolded.append((self._name, self._refusal))
        elif is_worth_telling:
            run.served += 1
            run.loops.report(self._name, self._refusal)
