"""Which inputs get a gradient from which results, and which a call's data leaves without one."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.statements import Name, Statement
from loopgrad.compiler.vectorised.passes import flow

_MOST_MASKS = 128  # Each costs a reduction in every call.


class Paths:
    """The ways that a gradient can take through some statements."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self._makers: dict[Name, list[Statement]] = defaultdict(list)
        for x in filter(flow.has_slope, statements):
            for name in x.gives:
                self._makers[name].append(x)

    def reached(
        self, outputs: Iterable[Value], ends: Collection[Name] = (), unread: Collection[Name] = ()
    ) -> set[Name]:
        """What the outputs' gradients reach. They stop at `ends`, and no op uses the `unread`."""
        pending: list[Name] = [*filter(flow.is_float, outputs)]
        found = {*pending}
        for name in pending:
            for x in () if name in ends else self._makers[name]:
                used = {y for y in x.uses if y not in unread or isinstance(x, ir.Make)}
                pending += (new := {*filter(flow.is_float, used)} - found)
                found |= new
        return found


class Usage:
    """Torch gives None to a tensor that is used only under branches which no iteration takes.

    `inputs` are those with a gradient, by position. `reads` pairs each value with every mask under
    which it is read, or with None.
    """

    def __init__(
        self, statements: Sequence[Statement], outputs: Sequence[Value],
        inputs: Mapping[int, Value], reads: Sequence[tuple[Value, Value | None]],
    ) -> None:  # fmt: skip
        self._paths, self._outputs, self._inputs = Paths(statements), outputs, inputs
        always, reached = {x for x, mask in reads if mask is None}, self._paths.reached(outputs)
        self._reads = [(x, mask) for x, mask in reads if x not in always and x in reached]
        self.unused = functools.lru_cache(64)(self._unused)
        self.optional = {p for p in self.unused(frozenset()) if inputs[p] in reached}
        live = flow.with_gradients(statements, self.optional)
        self.masks = [*{mask: None for x, mask in self._reads if x in live and mask}]
        if len(self.masks) > _MOST_MASKS:
            self.masks, self.optional = [], set()

    def _unused(self, taken: frozenset[Value]) -> set[int]:
        """The inputs that get no gradient, if only these masks hold in any iteration."""
        unread = {x for x, _ in self._reads} - {x for x, mask in self._reads if mask in taken}
        reached = self._paths.reached(self._outputs, unread=unread)
        return {position for position, x in self._inputs.items() if x not in reached}


def through_result(statements: list[Statement], result: Value) -> list[Statement]:
    """Have what reads a returned tensor after its last write read the result, as in Python."""
    whole = flow.makers(statements)[result]
    if not isinstance(whole, ir.Read) or not whole.place.is_whole:
        return statements
    old = whole.place.buffer
    writes = [i for i, x in enumerate(statements) if isinstance(x, ir.Write) and old in x.gives]
    if not writes:
        return statements
    loop = statements[writes[-1]].loops[:1]
    end = 1 + max([writes[-1], *(i for i, x in enumerate(statements) if x.loops[:1] == loop != ())])
    new = dataclasses.replace(old)

    def moved(x: Statement) -> Statement:
        if not isinstance(x, ir.Read) or x.place.buffer is not old:
            return x
        return dataclasses.replace(x, place=dataclasses.replace(x.place, buffer=new))

    later = [moved(x) for x in statements[end:] if x is not whole]
    return [*statements[:end], whole, ir.Make(new, result), *later]
