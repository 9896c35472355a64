"""Count what an attempt costs, and refuse the function once it cannot be compiled."""

from typing import NoReturn

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.elements.ir.ids import MOST_VALUES
from loopgrad.compiler.elements.tracing.frames import Nest
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.errors import CompileError, Site, refusal

MOST_STEPS = 3_000_000
_SLICE = "Use a slice for an axis that the loop passes through whole, such as the channels."


class Limits:
    """A step is one read, write or iteration."""

    def __init__(self, nest: Nest, budget: Budget) -> None:
        self._nest, self.budget = nest, budget
        self.steps = self.eager_steps = 0  # ours, and those that the plain function would make
        self.failure: CompileError | None = None  # kept, in case the user's code catches it
        self.is_too_large = False  # One iteration at a time would be no smaller.

    def refuse(self, cause: str, cure: str, site: Site | None = None) -> NoReturn:
        self._nest.unmask()
        self.failure = self.failure or refusal(cause, site or running_site(), cure)
        raise self.failure

    def count_step(self) -> None:
        self.steps, self.eager_steps = self.steps + 1, self.eager_steps + self._nest.top.size
        self.check_steps(self.steps)
        self.budget.check()

    def check_size(self, count: float) -> None:
        if count > MOST_VALUES:
            self.is_too_large = True
            self.refuse(
                f"the function holds or computes more than the limit of {MOST_VALUES:,} values",
                "Call it on a part of the batch at a time.",
            )
        self.budget.check_values(count)

    def check_iterations(self, count: int) -> None:
        if count > MOST_VALUES:
            self.is_too_large = True
            self.refuse(
                f"this loop makes {count:,} iterations, and the limit is {MOST_VALUES:,}", _SLICE
            )

    def check_steps(self, count: float) -> None:
        if count > MOST_STEPS:
            self.is_too_large = True
            cause = f"tracing needs more than the limit of {MOST_STEPS:,} steps, one after another"
            self.refuse(cause, _SLICE)
