"""Calls and graphs as text."""

from collections.abc import Iterator
from typing import Any

import torch

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Call, Graph, Meta, Value

_DTYPES = {"float": "f", "int": "i", "uint": "u", "bfloat": "bf", "complex": "c"}


class Names:
    """Numbers things in the order of their first mention, with one count for each prefix."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[Any, int]] = {}

    def of(self, thing: Any, prefix: str = "v") -> str:
        numbers = self._numbers.setdefault(prefix, {})
        return f"{prefix}{numbers.setdefault(thing, len(numbers))}"

    def declared(self, value: Value | None) -> str:
        if value is None:
            return "_"
        return f"{self.of(value)}: {type_text(value.meta.dtype, value.shape)}"


def type_text(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    """A dtype and a shape, in short.

    >>> type_text(torch.float32, (4, 3))
    'f32[4,3]'
    """
    name = str(dtype).removeprefix("torch.")
    kind = name.rstrip("0123456789")
    return f"{_DTYPES.get(kind, kind)}{name[len(kind) :]}[{','.join(map(str, shape))}]"


def call_text(call: Call, names: Names) -> str:
    """One line, as in `v2: f32[3] = add(v0, v1)`."""
    right = f"{call.op.name}({', '.join(_argument(x, names) for x in call.args)})"
    return f"{', '.join(map(names.declared, call.outs))} = {right}" if call.outs else right


def graph_text(graph: Graph) -> str:
    """A line for each call. The graphs inside a loop or a custom Function are indented under it."""
    return "\n".join(_lines(graph, Names()))


def _lines(graph: Graph, names: Names) -> Iterator[str]:
    yield f"given {', '.join(map(names.declared, graph.inputs))}"
    yield from (f"{names.declared(x)} = constant" for x in graph.constants)
    for call in graph.calls:
        text = call_text(call, names)
        if isinstance(loop := call.op, p.Loop):
            text += f" of {loop.length} steps, {loop.constants} constant, {loop.carries} carried"
        yield text
        yield from (f"  {x}" for inner in p.graphs_in(call.op) for x in _lines(inner, names))
    yield f"return {', '.join(_argument(x, names) for x in graph.outputs)}"


def _argument(x: Any, names: Names) -> str:
    if isinstance(x, Value):
        return names.of(x)
    if type(x) is tuple:
        return f"[{', '.join(_argument(item, names) for item in x)}]"
    if isinstance(meta := getattr(x, "meta", x), Meta):
        return type_text(meta.dtype, meta.shape)
    return str(x).removeprefix("torch.")
