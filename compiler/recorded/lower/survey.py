"""Find out whether XLA can run a loop's body, by tracing the rule of each of its calls."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
from jax import Array

from loopgrad.compiler.errors import FEEDS_OTHERS
from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Call, Graph, operands, spelled, substitute
from loopgrad.compiler.lowering.calls import apply
from loopgrad.compiler.lowering.rules import NoRule
from loopgrad.interop.specs import Spec


class _Finding(NamedTuple):
    objection: str | None = None
    missing: tuple[int, ...] = ()  # the results that the rule does not give
    has_checks: bool = False


class Survey:
    def __init__(self) -> None:
        self._found: dict[Hashable, _Finding] = {}

    def objection(self, body: Graph) -> tuple[Call, str] | None:
        """A call that XLA cannot run, and why."""
        used = {*body.outputs, *[x for call in body.calls for x in operands(call.args)]} - {None}
        for call in body.calls:
            if isinstance(call.op, p.Custom):
                if found := self.objection(call.op.forward) or self.objection(call.op.backward):
                    return found
            elif not isinstance(call.op, p.Loop):
                cause, missing, _ = self._finding(call)
                if cause or any(call.outs[i] in used for i in missing):
                    return call, cause or f"loopgrad has no rule for a result of `{call.op.name}`"
        return None

    def has_checks(self, body: Graph) -> bool:
        """Whether some data would have to be left to torch. A `REQUIRE` follows such a loop."""
        customs = [call.op.forward for call in body.calls if isinstance(call.op, p.Custom)]
        plain = [call for call in body.calls if not p.graphs_in(call.op)]
        return any(self._finding(call).has_checks for call in plain) or any(
            map(self.has_checks, customs)
        )

    def is_simple(self, call: Call) -> bool:
        """Whether XLA gives all of a call's results, for any data."""
        return self._finding(call) == _Finding()

    def _finding(self, call: Call) -> _Finding:
        names = {x: x.meta for x in operands(call.args)}
        key = call.op, spelled(call.args, names), *[y and y.meta for y in call.outs]
        if key not in self._found:
            self._found[key] = _trace(call)
        return self._found[key]


def _trace(call: Call) -> _Finding:
    if call.op in p.EXPECTATIONS:
        return _Finding("the shape of a tensor in it depends on data")
    if call.op is p.RESULT:
        return _Finding(FEEDS_OTHERS)
    given, checks = operands(call.args), list[Array]()

    def run(*arrays: Array) -> Any:
        return apply(call, substitute(call.args, dict(zip(given, arrays, strict=True)).get), checks)

    try:
        with jax.enable_x64(True):
            results = jax.eval_shape(run, *[Spec(x.shape, x.meta.dtype).aval() for x in given])
    except Exception as error:
        what = str(error) if isinstance(error, NoRule) else "these arguments"
        return _Finding(f"loopgrad has no rule for `{call.op.name}`{what and ' with '}{what}")
    return _Finding(None, tuple(i for i, y in enumerate(results) if y is None), bool(checks))
