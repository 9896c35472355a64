"""Run each call compiled or plain, and keep what choosing costs to a small share of the time."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from loopgrad.compiler.choice.history import History
from loopgrad.compiler.choice.planner import Planner, has_jax_arrays
from loopgrad.compiler.choice.signature import signature
from loopgrad.compiler.choice.turns import Turns
from loopgrad.compiler.choice.verdict import Terms, Verdict
from loopgrad.compiler.choice.ways import Way, Ways
from loopgrad.compiler.elements import execute
from loopgrad.compiler.errors import CompileError, CompileWarning, Tied, start_of, warn
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.modes import Mode, current_mode
from loopgrad.compiler.trees import Arguments
from loopgrad.compiler.vectorised.checks import Unmet
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.op import is_transformed

_MOST_SIGNATURES, _MOST_MISSES = 256, 3
# After a choice of the plain way, it runs for this many times what that cost, before the next.
_PATIENCE = 50


@dataclass
class _Tab:
    """The calls that have one signature. Times are in seconds."""

    mode: Mode | None = None  # of the last choice
    owed: float = 0  # to be run plain before the next one
    spent: float = 0  # on plain runs since the last compile
    was_plain: bool = False
    misses: int = 0  # calls in a row that a vectorised plan has not covered
    way: Way = Way.UNKNOWN
    checkpointed: tuple[Mode, Mode] | None = None  # the mode that was asked for, and the way taken


class Chooser:
    def __init__(self, planner: Planner, strict: bool) -> None:
        self.planner, self._strict, self._ways = planner, strict, Ways(planner)
        self._judge = self._ways.traced
        self._tabs = functools.lru_cache(_MOST_SIGNATURES)(lambda _: _Tab())
        self._owed_by_new = 0.0  # as `_Tab.owed`, for the signatures that are yet to come
        self._warned: set[str] = set()
        self._turns = Turns()

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        asked = mode = current_mode()
        if self._strict and asked == "auto":
            mode = "compiled"
        tab = self._tabs(signature(self.planner.fn, args, kwargs))
        if internals.checkpoint_hook() is None:
            if tab.misses >= _MOST_MISSES:
                return self._unvectorised.call(args, kwargs)
            return self._in_mode(mode, tab, (args, kwargs), None)
        # A checkpoint runs the function again in backward, and must find the same tensors saved.
        if tab.checkpointed and (tab.checkpointed[0] == asked or internals.in_backward()):
            asked, mode = tab.checkpointed
        tab.checkpointed = asked, mode
        return self._in_mode(mode, tab, (args, kwargs), asked)

    def plan(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, State, str | None]:
        """As `Ways.plan`."""
        tab = self._tabs(signature(self.planner.fn, args, kwargs))
        return self._ways.plan((args, kwargs), tab.way)

    def _in_mode(self, mode: Mode, tab: _Tab, call: Arguments, checkpointed: Mode | None) -> Any:
        if mode == "plain":
            self._warn_of_cut()
            return self.planner.fn(*call[0], **call[1])
        is_new = tab.mode is None and mode == "auto"
        owed = tab.owed if tab.mode == mode else self._owed_by_new if is_new else 0
        if owed > 0 and checkpointed is None and not self._judge.must_watch:
            return self._run_plain(tab, call)

        start = time.perf_counter()
        terms = Terms(mode == "auto", not self._strict, checkpointed is not None, tab.spent)
        with self._turns.taken() as is_free:
            verdict, error = Verdict(), None
            if is_free:
                verdict, tab.way = self._ways.decide(call, terms, tab.way)
                self._turns.note(self.planner.changes_objects or verdict.refusal is not None)
            if verdict.is_compiled:
                tab.mode, tab.owed = mode, 0
                tab.spent = 0 if verdict.is_new else tab.spent
                if checkpointed is not None:
                    tab.checkpointed = checkpointed, "compiled"
                if verdict.finish is not None:
                    tab.was_plain = False
                    return verdict.finish()
                plan, state = verdict.plan, verdict.state
                assert plan is not None and state is not None
                outputs, error = execute.attempt(plan, state)
                if error is None and self._judge.vouches_for(call, plan, state, outputs):
                    tab.misses = 0
                    return execute.finish(plan, state, outputs)
        if isinstance(error, Unmet):
            return self._beyond_plan(error, mode, tab, call, checkpointed)
        if not is_free or (verdict.is_compiled and self._is_left_to_python(verdict, error)):
            return self._run_plain(tab, call)
        if error is not None:
            if not verdict.may_fall_back:
                raise error
            verdict = Verdict(refusal=str(error) if isinstance(error, CompileError) else None)
        elif checkpointed is not None and (mode == "auto" or tab.mode is None):
            tab.checkpointed = checkpointed, "plain"
        return self._fall_back(verdict, tab, mode, call, terms, time.perf_counter() - start)

    def _is_left_to_python(self, verdict: Verdict, error: Exception | None) -> bool:
        """Whether a call whose program has run, and has written nothing yet, has to run plain.

        Even under `strict`, only Python can break a tie, or make its own writes before it raises.
        """
        if error is None or isinstance(error, Tied):
            return True
        assert verdict.plan is not None and verdict.state is not None
        has_plain_way = not (self.planner.through_numpy or verdict.state.has_jax_arrays)
        has_writes = bool(verdict.plan.writes or verdict.plan.changed)
        return has_plain_way and has_writes and not isinstance(error, CompileError)

    def _beyond_plan(
        self, unmet: Unmet, mode: Mode, tab: _Tab, call: Arguments, checkpointed: Mode | None
    ) -> Any:
        """A call that its vectorised plan does not cover."""
        if unmet.rooms:
            self.planner.outgrow(call, unmet.rooms)
            return self._in_mode(mode, tab, call, checkpointed)
        result = self._unvectorised.call(*call)
        tab.misses += not (is_transformed() or has_jax_arrays(call))
        return result

    @functools.cached_property
    def _unvectorised(self) -> "Chooser":
        planner = Planner(self.planner.fn, self.planner.through_numpy, vectorises=False)
        return Chooser(planner, self._strict)

    def _fall_back(
        self, verdict: Verdict, tab: _Tab, mode: Mode, call: Arguments, terms: Terms, cost: float
    ) -> Any:
        is_jax = verdict.refusal is not None and has_jax_arrays(call)
        if verdict.refusal is not None and not is_jax and not verdict.is_over_budget:
            self._warn(verdict.refusal)
        history = verdict.state and History(verdict.state, is_thorough=verdict.is_over_budget)
        spent = tab.spent
        try:
            result = self._run_plain(tab, call)
        except (TypeError, AttributeError) as error:
            if not is_jax:
                raise
            raise CompileError(verdict.refusal) from error  # Its body is in torch's terms.
        # The first choice is kept by the judge, so the second is cheap unless the state moves on.
        is_costly = tab.was_plain or verdict.is_over_budget
        is_by_rule = mode == "auto" and torch.are_deterministic_algorithms_enabled()
        owed = _PATIENCE * cost - (tab.spent - spent) if is_costly and not is_by_rule else 0
        tab.mode, tab.owed, tab.was_plain = mode, owed, True
        self._owed_by_new = _PATIENCE * cost - (tab.spent - spent) if verdict.is_deferred else 0
        if history and history.mark_kept_buffers(verdict.plan):
            self._judge.must_watch = True
        if history and verdict.is_over_budget and history.backward_would_raise(result):
            self._judge.lift_budget()
            if history.is_untouched():
                verdict = self._judge.decide(call, terms)
                if verdict.is_compiled:
                    return self._in_mode("compiled", tab, call, None)
        if verdict.refusal is not None:
            self._warn(verdict.refusal)
        return result

    def _run_plain(self, tab: _Tab, call: Arguments) -> Any:
        start = time.perf_counter()
        result = self._turns.run_plain(self.planner.fn, call)
        seconds = time.perf_counter() - start
        tab.owed, tab.spent = tab.owed - seconds, tab.spent + seconds
        self._owed_by_new -= seconds
        return result

    def _warn(self, refusal: str) -> None:
        """Once for each line, since a cause may hold sizes that change."""
        line = next((x for x in refusal.splitlines() if x.startswith('  File "')), refusal)
        if line not in self._warned:
            self._warned.add(line)
            warn(f"`{self.planner.name}` runs as plain Python, because {refusal}", CompileWarning)

    def _warn_of_cut(self) -> None:
        if self.planner.through_numpy and torch.is_grad_enabled():
            self._warn(
                'the mode is "plain". There `through_numpy` has no effect, so the gradient is cut '
                f"wherever a tensor goes to NumPy or Python\n{start_of(self.planner.fn)}\n"
                "Leave that mode before you train."
            )
