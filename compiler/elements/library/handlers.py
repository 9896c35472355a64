"""What a handler is: a function that does to proxies what one of torch's or NumPy's does.

It gets the `LibraryCall` and then the call's own arguments, under torch's or NumPy's names.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from loopgrad.compiler.elements.operations.standins import probe
from loopgrad.compiler.elements.tracing.tracer import Tracer

Handlers = dict[str, Callable[..., Any]]


class LibraryCall(NamedTuple):
    """One call of a torch or NumPy function."""

    tracer: Tracer
    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def result(self, operands: int = 0) -> Any:
        """What the real function would give, as a `Like`. It raises what the real one would."""
        return probe(self.tracer, self.name, self.fn, self.args, self.kwargs, operands)

    def refuse(self, what: str = "") -> NoReturn:
        self.tracer.refuse(
            f"`{self.name}` cannot be traced{what}",
            "Write it with the operations that docs/operations.md lists, or call it outside the "
            "compiled function.",
        )


def with_in_place(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a handler as also serving the name with a trailing underscore."""
    handler.has_in_place = True  # type: ignore[attr-defined]
    return handler


def with_lanes(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a handler as taking numbers that differ between lanes."""
    handler.takes_lanes = True  # type: ignore[attr-defined]
    return handler
