"""Count what an attempt costs, and refuse the function once it cannot be compiled."""

from typing import NoReturn

from loopgrad.compiler.budget import Budget, GivesWay
from loopgrad.compiler.elements.ir.ids import MOST_VALUES
from loopgrad.compiler.elements.tracing.frames import Nest
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.errors import CompileError, Site, refusal

MOST_STEPS = 3_000_000
# A trace gives way at so many values, and so many for each step: in lanes, and one by one.
_COARSE, _COARSE_IN_TURN, _FEWEST_IN_TURN = (1 << 22, 1024), (1 << 17, 16), 200
_SLICE = "Use a slice for an axis that the loop passes through whole, such as the channels."


class Limits:
    """A step is one read, write or iteration."""

    def __init__(self, nest: Nest, budget: Budget) -> None:
        self._nest, self.budget = nest, budget
        self.steps = self.eager_steps = 0  # ours, and those that the plain function would make
        self._values = 0  # that have been read, computed or written since the first loop began
        self.failure: CompileError | None = None  # kept, in case the user's code catches it
        self.is_too_large = False  # One iteration at a time would be no smaller.

    def refuse(self, cause: str, cure: str, site: Site | None = None) -> NoReturn:
        self._nest.unmask()
        self.failure = self.failure or refusal(cause, site or running_site(), cure)
        raise self.failure

    def count_step(self) -> None:
        self.steps, self.eager_steps = self.steps + 1, self.eager_steps + self._nest.top.size
        self.check_steps(self.steps)
        self.budget.steps = max(self.budget.steps, self.eager_steps)
        self.budget.check()

    def count_values(self, count: int) -> None:
        if self.budget.may_give_way and (self._nest.loops or self._nest.iterations):
            self._values += count
            is_in_turn = self.steps > max(_FEWEST_IN_TURN, self.eager_steps // 4)
            least, by_step = _COARSE_IN_TURN if is_in_turn else _COARSE
            if self._values > max(least, by_step * self.eager_steps):
                raise GivesWay

    def check_size(self, count: float) -> None:
        if count > MOST_VALUES:
            self.is_too_large = True
            self.refuse(
                f"the function holds or computes more than the limit of {MOST_VALUES:,} values",
                "Call it on a part of the batch at a time.",
            )
        self.budget.check_values(count)

    def check_iterations(self, count: int) -> None:
        self.budget.steps = max(self.budget.steps, count)
        if count > MOST_VALUES:
            self.is_too_large = True
            self.refuse(
                f"this loop makes {count:,} iterations, and the limit is {MOST_VALUES:,}", _SLICE
            )

    def check_steps(self, count: float) -> None:
        self.budget.steps = max(self.budget.steps, count)
        if count > MOST_STEPS:
            self.is_too_large = True
            cause = f"tracing needs more than the limit of {MOST_STEPS:,} steps, one after another"
            self.refuse(cause, _SLICE)
