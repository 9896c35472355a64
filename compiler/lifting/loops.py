"""What a compiled function keeps from call to call: a judge for each of its loops."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from loopgrad.compiler.choice.judge import Judge
from loopgrad.compiler.choice.signature import signature
from loopgrad.compiler.choice.terms import Subject
from loopgrad.compiler.errors import CompileError, CompileWarning, start_of, warn
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.modes import current_mode
from loopgrad.interop.naming import name_of
from loopgrad.interop.torch_internals import checkpoint_hook

_FIRST_SEARCHES, _CALLS_BETWEEN_SEARCHES, _MOST_SIGNATURES = 2, 32, 256


class Loops:
    def __init__(self, fn: Callable[..., Any], strict: bool, through_numpy: bool) -> None:
        name = getattr(fn, "__qualname__", None) or name_of(fn)
        self.subject = Subject(name, strict, through_numpy, holds_detour=through_numpy)
        self.start = start_of(fn)
        self.judges: dict[Hashable, Judge] = {}
        self.weighed: set[Hashable] = set()  # the refusals that have been reported, or passed over
        self._ways: dict[Judge, frozenset[int]] = {}  # the ids of the code on the way to a loop
        self._calls = functools.lru_cache(_MOST_SIGNATURES)(lambda _: itertools.count())
        self._warned: set[str] = set()

    def judge(self, key: Hashable, **about: Any) -> Judge:
        """`about` says how its subject differs from the whole function."""
        if key not in self.judges:
            self.judges[key] = Judge(self.subject._replace(**about))
        return self.judges[key]

    @property
    def ways(self) -> frozenset[int]:
        """The ids of the code on the way to each loop that is still worth compiling."""
        known = self._ways.copy()  # Another thread may be adding to it.
        return frozenset().union(*(way for judge, way in known.items() if judge.is_promising))

    def note_way(self, judge: Judge, way: set[int]) -> None:
        self._ways[judge] = self._ways.get(judge, frozenset()) | way

    def is_due_to_search(self, call: Invocation) -> bool:
        """Following every call costs time, so most calls in "auto" take only the known `ways`."""
        if self.subject.strict or self.subject.through_numpy or current_mode() != "auto":
            return True
        if checkpoint_hook() is not None:  # Backward has to find the same loops again.
            return True
        number = next(self._calls(signature(call)))
        return number < _FIRST_SEARCHES or not number % _CALLS_BETWEEN_SEARCHES

    def whole(self) -> Judge:
        """The one for calls in which the function is compiled as a whole."""
        return self.judge(None)

    def report(self, name: str, refusal: CompileError) -> None:
        """Raise it under `strict`. Otherwise warn once for each line, as a cause may hold sizes."""
        if self.subject.strict:
            raise CompileError(f"a loop in `{name}` cannot be compiled, because {refusal}")
        self.warn(f"a loop in `{name}` runs as plain Python, because {refusal}")

    def warn(self, text: str) -> None:
        line = next((x for x in text.splitlines() if x.startswith('  File "')), text)
        if line not in self._warned:
            self._warned.add(line)
            warn(text, CompileWarning)
