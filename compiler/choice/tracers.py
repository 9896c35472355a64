"""Pick between the vectoriser and the element tracer, which make the same kind of plan.

The vectoriser goes first, since it reads each loop's body just once. But on a small loop with
fixed indices the tracer finds more, such as wavefronts and kernels, and costs little.
"""

import functools
from collections.abc import Callable
from typing import Any

from loopgrad.compiler.budget import Budget, OverBudget
from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.trees import Arguments
from loopgrad.compiler.vectorised.checks import fitted
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.plan import make_plan
from loopgrad.compiler.vectorised.reading import Reading, read
from loopgrad.compiler.vectorised.values.builder import Lessons
from loopgrad.interop.bridge.op import is_transformed
from loopgrad.interop.torch_internals import outside_transforms

# From how many values on the vectoriser is better: at arithmetic, at copies that slices and
# reshapes can do, and at the rest, on which the tracer would take several seconds.
_LARGE_IF_FLAT, _LARGE_IF_STRIDED, _LARGE = 1 << 14, 1 << 18, 1 << 22
# The recorder is better at steps of this many values: side by side, and one after another.
_COARSE, _COARSE_IN_TURN = 1024, 16
_LONG = 300  # More statements take XLA seconds, which a small loop does not repay.
_MANY = 256  # steps, which may be of any size if none waits for another
_WIDE = 64  # A scan that has this many reads and writes in each step holds loops of its own.


class Attempt:
    """The vectoriser's, at one call. `objection` says why it has no plan."""

    def __init__(
        self, fn: Callable[..., Any], call: Arguments, state: State, lessons: Lessons,
        through_numpy: bool, budget: Budget,
    ) -> None:  # fmt: skip
        self._read = lambda: read(fn, call, state, lessons, through_numpy, budget)
        self._budget, self.objection = budget, ""
        # A graph cannot hand a call on, so it assumes no whole slices unless its ops need them.
        self._reading: Reading | None = None
        for lessons.clips in (True, False) if state.is_for_a_graph else (False,):
            self._reading = self._tried(self._read)
            if self._reading is not None:
                break

    def _tried(self, step: Callable[[], Any]) -> Any:
        try:
            with outside_transforms():
                return step()
        except Unfit as unfit:
            self.objection = str(unfit)
        except Exception as error:  # A fault of ours must not cost what the tracer can do.
            self.objection = f"vectorising it raises {error!r}"
        self._reading = None
        return None

    def may_rescue(self, error: BaseException) -> bool:
        """Whether the tracer has failed for its size, or for values that a transform hides."""
        if (reading := self._reading) is None:
            return False
        is_hidden = reading.builder.state.is_for_a_graph or is_transformed()
        return is_hidden or isinstance(error, OverBudget) or reading.values > _LARGE

    @property
    def has_stages(self) -> bool:
        """Whether one result is computed from another, which the tracer cannot tell autograd."""
        return self._reading is not None and bool(self._reading.feeding)

    @property
    def goes_first(self) -> bool:
        reading = self._reading
        if reading is None or self._tried(functools.partial(getattr, reading, "body")) is None:
            return False
        steps, in_turn = max(1, reading.eager_steps), reading.steps_in_turn
        grain = reading.values / steps
        is_recordable = steps < _WIDE * in_turn and grain >= _COARSE_IN_TURN
        if is_recordable and (self._budget.may_give_way or not reading.is_indexed_by_data):
            return False
        if reading.is_indexed_by_data:
            return True
        is_many = steps >= _MANY and not in_turn
        is_fine = grain < _COARSE or is_many or not self._budget.may_give_way
        if reading.has_whole_windows:  # The tracer may find the kernel of `local_conv`.
            least = _LARGE
        elif reading.only_copies or len(reading.program.statements) > _LONG:
            least = _LARGE_IF_STRIDED if reading.is_strided else _LARGE
        else:
            least = _LARGE_IF_FLAT
        return reading.values > least and is_fine

    def plan(self) -> Plan | None:
        if (reading := self._reading) is None:
            return None
        if reading.builder.guessed:
            return self._tried(lambda: make_plan(fitted(self._read)))
        return self._tried(lambda: make_plan(reading))
