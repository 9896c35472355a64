"""Undo what a run does to the caller's objects and random streams.

Which objects a run can change is known only once it has run. So they are looked for again, and
their contents noted, just before each piece of code runs for the first time.
"""

import collections
import dis
import functools
import importlib.util
import itertools
from collections.abc import Hashable
from types import CellType, CodeType
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.errors import OUTSIDE, CompileError, Site, Stopped, refusal, start_of, stop
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.reach import Reach, is_cache
from loopgrad.compiler.guards.state import Arrays, Globals, State
from loopgrad.compiler.guards.walk import capture
from loopgrad.compiler.invocation import Invocation

Snapshot = dict[int, Any]

_SETTERS = "setattr", "delattr", "__setattr__", "__delattr__"
_CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT"
_CHANGE_ARGUMENTS = "heapq", "bisect", "operator", "collections", "numpy"
# These may write to an array, and no watch sees them.
_UNSEEN = np.ufunc, type(np.copyto)


class Sandbox:
    """`state` is what the guards found at its making. Its objects come first in `objects`."""

    def __init__(self, call: Invocation, reach: Reach) -> None:
        self._fn, self._arguments, self.reach = call.fn, call.named, reach
        self.start = start_of(call.fn)
        self.objects: list[Any] = []
        self._known: set[Hashable] = set()
        self._before: Snapshot = {}
        self._cached: set[int] = set()  # the ids of the code of cached helpers
        self._streams: dict[torch.Generator, torch.Tensor] = {}
        self._numpys = _numpy_stream()
        self._may_draw = False  # Code that names `np.random` has run.
        self.writes = effects.Writes(self.objects)
        self.state = self._extend()

    def _extend(self, *more: Any) -> State:
        state = capture(self._fn, self._arguments, self.reach, [*self.objects, *more])
        is_first = not self.objects
        for holder in state.objects:
            key = _identity(holder)
            if is_first or key not in self._known:
                self._known.add(key)
                if (contents := effects.contents(holder)) is not None:
                    self._before[len(self.objects)] = contents
                self.objects.append(holder)
                if is_cache(holder) and hasattr(holder.__wrapped__, "__code__"):
                    self._cached.add(id(holder.__wrapped__.__code__))
        return state

    def _look_further(self, *more: Any) -> None:
        try:
            self._extend(*more)
        except CompileError as error:
            raise Stopped(error) from None

    def admit(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """This code is about to run."""
        self.note_stores(code, is_users=True)
        if any(x is np or isinstance(x, _UNSEEN) for x in map(namespace.get, code.co_names)):
            self.writes.kinds |= {np.ndarray, Arrays}
        if self.reach.add(code, namespace):
            self._look_further()

    def note_stores(self, code: CodeType, is_users: bool) -> None:
        """A library's `__setattr__` sets what its caller has named."""
        if not self.writes.was_alone and (is_users or code.co_name not in _SETTERS):
            keys, kinds, offsets = _stores(code)
            self._may_draw |= "random" in code.co_names
            self.writes.keys |= keys
            self.writes.kinds |= kinds
            self.writes.suspects |= {(id(code), offset) for offset in offsets}

    def note_torch_call(self, site: Site | None) -> None:
        """An `x[i] = y` or an `x += y` that calls torch changes no container."""
        if site is not None:
            self.writes.suspects.discard((id(site.code), site.offset))

    def note_call(self, fn: Any, owner: Any) -> None:
        """A C function, or a method of `owner`, is about to run. Its arguments cannot be seen."""
        if self.writes.was_alone:
            return
        if isinstance(owner, effects.CONTAINERS):
            self.writes.note(owner)
        elif owner is None and (fn.__module__ or "").lstrip("_").startswith(_CHANGE_ARGUMENTS):
            self.writes.kinds.update(effects.CONTAINERS)

    def admit_module(self, name: str, package: str | None) -> None:
        if self.reach.add_module(importlib.util.resolve_name(name, package)):
            self._look_further()

    def is_cached(self, code: CodeType) -> bool:
        return id(code) in self._cached

    def generators(self) -> list[torch.Generator]:
        return [x for x in self.objects if isinstance(x, torch.Generator)]

    def borrow(self, generator: torch.Generator) -> torch.Generator:
        if generator not in self._streams:
            self._streams[generator] = generator.get_state()
        return generator

    def key_now(self) -> list[object] | None:
        try:
            return capture(self._fn, self._arguments, self.reach).key
        except CompileError:
            return None

    def as_next_call_finds(
        self, changes: list[effects.Change]
    ) -> tuple[State, list[effects.Change]]:
        """A new walk, once the run is undone, and the changes by their positions in it."""
        state = capture(self._fn, self._arguments, self.reach)
        positions = {_identity(holder): i for i, holder in enumerate(state.objects)}
        keys = [_identity(self.objects[position]) for position, _ in changes]
        if not all(key in positions for key in keys):
            cause = "it changes an object that the guards do not find"
            raise refusal(cause, self.start, OUTSIDE)
        return state, [
            *{positions[key]: new for key, (_, new) in zip(keys, changes, strict=True)}.items()
        ]

    def look(self) -> Snapshot:
        return effects.snapshot(self.objects)

    def has_changed(self, since: Snapshot) -> bool:
        """Objects that were found later are compared with how they were found."""
        return bool(effects.differences(self.objects, self._before | since, self.writes.is_author))

    def keep_changes(self, since: Snapshot, answer: Any) -> None:
        """What has changed since then is not to be undone. A cache is about to hold `answer`."""
        for position, old, new in effects.differences(self.objects, since, lambda *_: True):
            before = self._before[position]
            if isinstance(new, dict):
                merged = before | new
                self._before[position] = {
                    key: x
                    for key, x in merged.items()
                    if x is not effects.Missing or before.get(key) is effects.Missing
                }
            elif isinstance(before, list) and effects.are_same(before, old):
                self._before[position] = new
            else:
                cause = "a cached helper or an import changes an object that the function changes"
                stop(cause, self.start)
        self._numpys = _numpy_stream()
        self._look_further(answer)

    def has_drawn(self) -> bool:
        """Whether NumPy's random stream has moved on."""
        now = _numpy_stream()
        return now[2:] != self._numpys[2:] or not np.array_equal(now[1], self._numpys[1])

    def undo(self) -> tuple[list[effects.Change], bool]:
        """The changes that the run had made, and whether it has drawn from NumPy's stream."""
        for generator, state in self._streams.items():
            generator.set_state(state)
        has_drawn = self.has_drawn()
        if has_drawn and (self.writes.was_alone or self._may_draw):
            np.random.set_state(self._numpys)
        return effects.undo(self.objects, self._before, self.writes.is_author), has_drawn


def _numpy_stream() -> Any:
    return np.random.get_state()


def _identity(holder: Any) -> Hashable:
    """Each walk makes its own `Globals` and `Arrays`."""
    if isinstance(holder, Globals):
        return id(holder.namespace), holder.names
    return (Arrays, id(holder.arrays[0])) if isinstance(holder, Arrays) else id(holder)


@functools.lru_cache(1024)
def _stores(code: CodeType) -> tuple[frozenset[str], frozenset[type], frozenset[int]]:
    """The names that some code assigns, and the kinds of object that it may change by no name.

    Last come the offsets of the instructions that may change any container.
    """
    names, offsets = set[str](), set[int]()
    kinds: set[type] = {collections.defaultdict}  # A mere lookup may change one.
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        verb, _, what = step.opname.partition("_")
        if verb in ("STORE", "DELETE") and what in ("ATTR", "GLOBAL"):
            names.add(step.argval)
        elif verb in ("STORE", "DELETE") and what == "DEREF":
            kinds.add(CellType)
        elif verb in ("STORE", "DELETE") and what in ("SUBSCR", "SLICE"):
            offsets.add(step.offset)
        elif step.opname == "BINARY_OP" and step.argrepr.endswith("="):
            is_count = before.opname in _CONSTANTS and type(before.argval) in (int, float)
            if is_count and step.argrepr != "*=":
                kinds |= {np.ndarray, Arrays}
            else:
                offsets.add(step.offset)
        elif step.argval in _SETTERS:
            kinds.add(object)
    return frozenset(names), frozenset(kinds), frozenset(offsets)
