"""Every private CPython name and convention that loopgrad uses, each with its reason.

Code is recognised by its identity where that is possible, since private names change.
"""

import ctypes
import dis
import functools
import gc
import importlib
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

# Only a frame says which instruction of the user's is running.
frame_at = sys._getframe

# The private halves of harmless public modules: those in Python, and those in C.
PRIVATE_IN_PYTHON = frozenset(
    ("_py_warnings", "_weakrefset", "_collections_abc", "_frozen_importlib")
)
PRIVATE_IN_C = frozenset(("_abc", "_sre", "_weakref", "_string", "_struct", "_warnings", "_typing"))
PRIVATE_PURE = frozenset(("_operator", "_functools", "_collections", "_bisect", "_heapq"))
# The harmless functions of modules that also have others.
HARMLESS_BY_MODULE = {
    "sys": {"_getframe", "exc_info", "exception", "intern", "getrecursionlimit"},
    "_thread": {"acquire", "release", "__enter__", "__exit__", "get_ident"},
    "_contextvars": {"get", "set", "reset"},
}
# Where locks are defined, and the modules whose objects call C code unseen by a profile function.
LOCKS, FOREIGN_CALLERS = "_thread", ("_ctypes", "_cffi")

# Since Python 3.14 a class keeps its annotations as a function, which holds all of its namespace.
ANNOTATES = "__annotate_func__"

# A logger calls this once it has decided to emit a message.
EMITS_LOG_MESSAGE = logging.Logger._log.__code__

# Every `import` statement that has to look for its module ends up here.
FINDS_MODULE = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]

# Every read of an environment variable ends up here, and calls the others.
READS_VARIABLE = type(os.environ).__getitem__.__code__
_CODECS = (getattr(os.environ, name) for name in ("encodekey", "decodevalue"))
ENVIRONMENT_CODE = READS_VARIABLE, os.getenv.__code__, *(fn.__code__ for fn in _CODECS)


def argument(frame: FrameType, position: int) -> Any:
    """An argument of a function that has just been called, whatever its name."""
    return frame.f_locals[frame.f_code.co_varnames[position]]


def imports_in(code: CodeType, package: str | None) -> Iterator[str]:
    """The modules that some code imports. Two instructions before each is its number of dots."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            yield importlib.util.resolve_name("." * level.argval + step.argval, package)


def globals_not_called(code: CodeType) -> Iterator[str]:
    """The globals that some code loads for another use than a call. The lowest bit marks a call."""
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL" and not (step.arg or 0) & 1:
            yield step.argval


@functools.lru_cache(1024)
def has_loop(code: CodeType) -> bool:
    """Whether some code, or a comprehension in it, jumps backward."""
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return any("BACKWARD" in x.opname for x in dis.get_instructions(code)) or any(
        map(has_loop, inner)
    )


@functools.lru_cache(1024)
def read_after_loops(code: CodeType) -> frozenset[str]:
    """The variables that a loop sets, and that the code after it reads before it sets them."""
    steps, names = [*dis.get_instructions(code)], set[str]()
    uses = [(x.offset, verb, name) for x in steps for verb, name in _variables_in(x)]
    ends = {x.argval: x.offset for x in steps if "BACKWARD" in x.opname}
    for start, end in ends.items():
        stored = {name for at, verb, name in uses if start <= at <= end and verb == "STORE"}
        firsts = {name: verb for at, verb, name in reversed(uses) if at > end}
        names |= {name for name in stored if firsts.get(name) == "LOAD"}
    return frozenset(names)


def _variables_in(step: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Since Python 3.13, one instruction may load or store two."""
    verbs = re.findall("(LOAD|STORE)_(?:FAST|DEREF)(?!_AND_CLEAR)", step.opname)
    return zip(verbs, step.argval if len(verbs) > 1 else [step.argval], strict=False)


def is_counting(frame: FrameType) -> bool:
    """Whether the running instruction is a call of `range`, or a multiplication."""
    return frame.f_lasti in _counting(frame.f_code)


@functools.lru_cache(1024)
def _counting(code: CodeType) -> frozenset[int]:
    """A call's source begins where that of the function's name does."""
    steps = [(x, x.positions) for x in dis.get_instructions(code) if x.positions]
    names = {at[::2] for x, at in steps if (x.opname, x.argval) == ("LOAD_GLOBAL", "range")}
    calls = {x.offset for x, at in steps if "CALL" in x.opname and at[::2] in names}
    return frozenset(calls | {x.offset for x, _ in steps if x.argrepr in ("*", "*=")})


def cached_answers(cache: Any) -> list[Any]:
    """What a `functools.cache` holds, among other things. Only the collector can list that."""
    parts = [x for x in gc.get_referents(cache) if x is not vars(cache)]
    store = [x for x in parts if type(x) is dict][-1]
    answers = [x for x in parts if x is not store]
    return answers + [*store.values()] * (cache.cache_parameters()["maxsize"] is None)


def sole_variable(frame: FrameType) -> str | None:
    """The name in the running call `f(name)`, if its argument is a variable of the frame."""
    return _sole_variable(frame.f_code, frame.f_lasti)


@functools.lru_cache(256)
def _sole_variable(code: CodeType, offset: int) -> str | None:
    for step in reversed([x for x in dis.get_instructions(code) if x.offset <= offset]):
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            return step.argval if isinstance(step.argval, str) else None
        if step.opname not in ("CALL", "PRECALL") or step.is_jump_target:
            return None
        if step.opname == "CALL" and step.offset != offset:
            return None
    return None


# A profiler that is written in C, as torch's is, cannot be put back by `sys.setprofile`. A call of
# this raises no event, so the profiler's calls and returns stay in pairs.
set_profiler = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyEval_SetProfile", ctypes.pythonapi)
)
_thread_state = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p))(
    ("PyThreadState_Get", ctypes.pythonapi)
)
_MOST_WORDS = 24


def current_profiler() -> tuple[int | None, int | None, Any]:
    """The arguments for `set_profiler`, and then the object that the second is the address of.

    In a thread's state, the C function lies two words before its object.
    """
    if (profiler := sys.getprofile()) is None:
        return None, None, None
    words = _thread_state()[:_MOST_WORDS]
    return words[words.index(id(profiler)) - 2], id(profiler), profiler
