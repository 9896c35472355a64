"""What is known of one variant of a function: whether it can be trusted, and whether it pays."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.guards.state import State

# A program must be this much quicker, or the gain is within the noise.
_WORTH = 0.9
_WORTH_OF_LONG_SHOT = 0.5  # A plain step of large tensors is often twice as quick once it is warm.
_PRICE = 10  # times the length of a doubtful compile
_MOST_STEPS_SAVED = 50  # A long good run must not pay for a bad one without end.


@dataclass
class Standing:
    """Times are in seconds, for a step forward and backward."""

    refusal: str | None = None
    checked: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # its programs
    programs: int = 0
    is_pinned: bool = False  # The plain function would do something else.
    is_timed: bool = False
    slower: str | None = None  # why it does not pay
    awaited: dict[int, bytes] | None = None  # It would, if the values that steer stayed these.
    price: float = 0  # It might, and is compiled once the plain function has run for this long.
    _plain: float | None = None  # None where the plain function is too slow to wait for
    _gain: float = 0
    _saved: float = 0

    def objection(self) -> str | None:
        return self.refusal or (None if self.is_pinned else self.slower)

    def set_times(self, plain: float | None, compiled: float, is_long_shot: bool = False) -> None:
        self.is_timed, self._plain = True, plain
        if plain is not None:
            self._gain = plain - compiled
            if compiled > (_WORTH_OF_LONG_SHOT if is_long_shot else _WORTH) * plain:
                self.slower = f"a step takes {_shown(compiled)} compiled, and {_shown(plain)} plain"

    def count_call(self) -> None:
        if self._plain is not None:
            self._saved = min(self._saved + self._gain, _MOST_STEPS_SAVED * self._plain)

    def count_trace(self, seconds: float, plan: Plan, state: State) -> None:
        """Charge a trace for new values, and give up once those have eaten what was gained."""
        if self._plain is not None:
            self._saved -= seconds
            if self._saved + self._gain < -self._plain / 2:
                self.await_values(seconds, self._plain, plan, state)

    def await_values(self, seconds: float, plain: float, plan: Plan, state: State) -> None:
        names = ", ".join(f"`{state.paths[p]}`" for p in plan.steering) or "a cache"
        self.slower = (
            f"new values in {names} are traced again, which takes {_shown(seconds)}, and a plain "
            f"step takes {_shown(plain)}"
        )
        self.awaited, self._saved = dict(plan.steering), 0

    def await_payment(self, compile_seconds: float) -> None:
        self.slower = f"XLA would take about {_shown(compile_seconds)}, for a small gain if any"
        self.price = _PRICE * compile_seconds

    def reconsider(self, state: State, spent: float) -> bool:
        """Whether what it waits for has come: the time, or the same steering values twice."""
        if self.awaited is not None:
            last, self.awaited = self.awaited, {p: state.bytes_of(p) or b"" for p in self.awaited}
            if last == self.awaited:
                self.slower = self.awaited = None
        elif 0 < self.price < spent and not self.is_timed:
            self.slower = None
        return self.slower is None


def _shown(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.1f} s"
