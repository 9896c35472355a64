"""Try a new program beside the plain function: is it right, and how long does each take?"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from loopgrad.compiler.budget import Budget, affordable
from loopgrad.compiler.choice.candidate import Candidate
from loopgrad.compiler.choice.check import Seen, mismatch, variations
from loopgrad.compiler.choice.rehearsal import Rehearsal, Run
from loopgrad.compiler.elements.admission.catching import site_of, unsupported
from loopgrad.compiler.errors import CLONE_IT, FEEDS_OTHERS, CompileError, refusal, start_of
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.surprises import have_same_surprises
from loopgrad.compiler.trees import Arguments

SECONDS = 2.0  # for one run of the plain function, forward and backward
_MEMORY = 2e9
# No step of the plain function is quicker than this. Steps in NumPy could not be stopped.
_SECONDS_PER_STEP = 5e-7
_LONG = 0.5  # A first run that takes longer than this owes little of it to torch's setting up.
_MOST_REPEATS, _SECONDS_OF_REPEATS = 4, 0.25

REPORT = "This is a bug in loopgrad. Please report it, with the function and its arguments."


def as_refusal(error: Exception, fn: Callable[..., Any]) -> CompileError:
    """An error that is no refusal already is a fault of ours."""
    if isinstance(error, CompileError):
        return error
    return refusal(f"compiling it raises {error!r}", start_of(fn), REPORT)


class Trial:
    """It starts with a run of the plain function, which may take `seconds`."""

    def __init__(
        self, fn: Callable[..., Any], call: Arguments, state: State, plan: Candidate,
        through_numpy: bool, seconds: float = 0,
    ) -> None:  # fmt: skip
        self._fn, self._state, self._plan, self._through_numpy = fn, state, plan, through_numpy
        # The plain function's gradient is cut where that of `through_numpy` is not.
        self._rehearsal = Rehearsal(fn, call, state, plan, with_gradients=not through_numpy)
        self._seconds = max(SECONDS, seconds)
        least = plan.eager_steps * _SECONDS_PER_STEP
        self._plain = self._run() if least < self._seconds else Run(seconds=least, was_stopped=True)
        self.plain_backward_raises = self._plain.backward_error is not None
        if self.plain_backward_raises:
            self._plain = self._run(copies=True)

    @property
    def is_plain_whole(self) -> bool:
        """Whether the plain function was seen to its end, and can stand in for the program."""
        run = self._plain
        return not (run.was_stopped or run.error or self.plain_backward_raises)

    def check_error(self) -> None:
        """The trace has raised. Refuse the function unless Python does so too."""
        error, plain = self._plan.error, self._plain
        assert error is not None
        if not plain.was_stopped and type(plain.error) is not type(error):
            cause, cure = unsupported(error)
            raise refusal(cause, site_of(error) or start_of(self._fn), cure) from error

    def check(self) -> bool:
        """Refuse a program that differs. False if this call's data raises, and so shows nothing."""
        plain, ours, start = self._plain, self._compiled, start_of(self._fn)
        # What torch has raised inside a plan is the data's doing only if the plain run raises too.
        is_own = ours.error is not None and self._plan.is_own_check(ours.error)
        is_torchs = ours.error is not None and ours.error.__cause__ is not None
        if ours.was_stopped or (is_own and (plain.error or not is_torchs)):
            return False
        if plain.error is not None and not self._through_numpy:  # which takes more than Python does
            cause = f"the plain function raises {plain.error!r}, which its plan does not"
            raise refusal(cause, site_of(plain.error) or start, "Mend this line.") from plain.error
        if (error := ours.error or ours.backward_error) is not None:
            raise refusal(
                f"its program raises {error.__cause__ or error!r}", start, REPORT
            ) from error
        if plain.seen is None or ours.seen is None or self._plan.reads_unset:
            return True
        coarsest = self._plan.coarsest
        if part := mismatch(ours.seen, plain.seen, self._varied(), coarsest, self._state):
            cause = f"its program and the plain function disagree on {part}"
            raise refusal(cause, start, REPORT)
        return True

    def has_same_surprises(self) -> bool:
        """Whether NaN and infinity stand where torch has them. `check` allows for rounding."""
        ours, plain = self._compiled.seen, self._plain.seen
        pairs = zip(ours.values, plain.values, strict=True) if ours and plain else ()
        return all(have_same_surprises(a, b) for a, b in pairs if isinstance(b, Tensor))

    def check_feeding(self, can_feed: bool) -> None:
        """Refuse a plan in which a result misses the gradient of others that are made from it.

        Unless it `can_feed`, none has such a gradient, and it need not be compiled to see that.
        """
        needed = self._plain.seen.feeding if self._plain.seen else {}
        if any(needed.values()):
            ours = self._compiled.seen.feeding if can_feed and self._compiled.seen else {}
            if any(bits & ~ours.get(key, 0) for key, bits in needed.items()):
                raise refusal(FEEDS_OTHERS, start_of(self._fn), CLONE_IT)

    def plain_seconds(self, at_least: float = 0) -> float:
        """One step's time. If it had to be stopped, that was only after `at_least` seconds."""
        if self._plain.was_stopped and self._seconds < at_least:
            self._seconds, self._plain = at_least, self._run(seconds=at_least)
            self.plain_backward_raises = self._plain.backward_error is not None
        if not self.is_plain_whole or self._plain.seconds > max(_LONG, 3 * (at_least or math.inf)):
            return self._plain.seconds
        return self._quickest_plain

    @functools.cached_property
    def _quickest_plain(self) -> float:
        """Swapping slows forward by more than it can measure, so it is left out where it can be."""
        run = _quickest(self._run, self._plain)
        if run.seen is None or run.seen.has_writes:
            return run.seconds
        forward = min(run.forward_seconds, self._rehearsal.bare_forward_seconds())
        return run.seconds - run.forward_seconds + forward

    def compiled_seconds(self) -> float:
        """One step's time, once XLA has compiled it."""
        return _quickest(self._rehearsal.compiled, self._compiled).seconds

    @functools.cached_property
    def _compiled(self) -> Run:
        return self._rehearsal.compiled()

    def _run(self, seconds: float = 0, **options: Any) -> Run:
        return self._rehearsal.plain(
            Budget(seconds or self._seconds, affordable(_MEMORY)), **options
        )

    def _varied(self) -> Iterator[Seen]:
        """These are slower than the first run, and must not be stopped where it was not."""
        for variation in variations(widens=not self._plan.generators):
            run = self._run(
                4 * self._seconds, variation=variation, copies=self.plain_backward_raises
            )
            if run.seen is not None:
                yield run.seen


def _quickest(step: Callable[[], Run], first: Run) -> Run:
    """A first run pays for what torch sets up lazily, and any may be disturbed."""
    best, seconds = first, 0.0
    for _ in range(_MOST_REPEATS):
        run = step()
        best, seconds = run if run.seconds < best.seconds else best, seconds + run.seconds
        if seconds > _SECONDS_OF_REPEATS:
            break
    return best
