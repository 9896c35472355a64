"""Follow what a mask has selected, to learn whether anything has looked at how many there are.

If nothing has, as in `x[mask] = 2 * y[mask]`, the recording holds for any mask.
"""

from collections.abc import Iterable

from loopgrad.compiler.ir.aten import Aten
from loopgrad.compiler.ir.graphs import Call, Op, Value, operands
from loopgrad.compiler.ir.primitives import EXPECT_SHAPE_IF_USED


class Selections:
    def __init__(self) -> None:
        self._unmeasured: set[Call] = set()  # the calls that expect a selection's shape
        self._sources: dict[Value | None, frozenset[Call]] = {}

    def __bool__(self) -> bool:
        return bool(self._unmeasured)

    def add(self, op: Aten, expectation: Call) -> None:
        if op.name == "index":
            self._unmeasured.add(expectation)
            self._sources[expectation.args[0]] = frozenset({expectation})

    def holds(self, value: Value) -> bool:
        return value in self._sources

    def measure(self, value: Value | None) -> None:
        self._unmeasured -= self._sources.get(value, frozenset())

    def measure_unused(self, given: Iterable[Value | None], calls: Iterable[Call]) -> None:
        """What a torch function is given and hands to no op, as `expand_as` does, gave its size."""
        for value in {*given}.difference(*(operands(call.args) for call in calls)):
            self.measure(value)

    def follow(self, op: Op, call: Call) -> None:
        selected = [x for x in operands(call.args) if x in self._sources] if self._sources else ()
        if not selected or (op.name == "index_put" and selected == [call.args[2]]):
            return
        if isinstance(op, Aten) and (op.is_pointwise or op.name in ("detach", "_to_copy")):
            sources = frozenset().union(*[self._sources[x] for x in selected])
            self._sources.update(dict.fromkeys(call.outs or selected, sources))
        else:
            for value in selected:
                self.measure(value)

    def settle(self) -> None:
        for expectation in self._unmeasured:
            expectation.op = EXPECT_SHAPE_IF_USED
