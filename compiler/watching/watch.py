"""Watch the Python of a run: note the code that runs, and stop it before any side effect.

It is a profile function, so it is called at each Python call and before each C call.
"""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import Context, copy_context
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any, NoReturn

import torch

from loopgrad.compiler.budget import uncollected
from loopgrad.compiler.errors import OUTSIDE, Site, Stopped, refusal
from loopgrad.compiler.guards.names import is_library
from loopgrad.compiler.guards.reach import is_cache
from loopgrad.compiler.guards.state import Probes
from loopgrad.compiler.watching import permitted
from loopgrad.compiler.watching.sandbox import Sandbox
from loopgrad.interop import python_internals as cpython
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.settings import autocast_dtypes

Action = Callable[[FrameType], None] | None


class Watch:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self.failure: Stopped | None = None  # kept, in case the user's code catches it
        self.has_raised = False  # whether a torch call has
        self.is_settled = True  # Nothing has run that the next run will skip.
        self.probes: Probes = {}
        self.questions: set[Callable[[], Any]] = set()  # about torch's state
        self.is_paused = False  # Torch's calls are then none of the front end's business.
        self.on_return: Action = None  # of a function of the user's
        self._actions: dict[int, tuple[CodeType, Action]] = {}
        self._ours = {id(Watch._watched.__code__)}  # the ids of our own code
        self._users: set[int] = set()
        self._permitted: set[Any] = set()
        self._backwards: set[type] = set()

    def all_probes(self) -> Probes:
        """What the run has asked of the world outside the guards' walk, with the answers."""
        probes = dict(self.probes)
        for ask in self.questions:
            probes[ask] = functools.partial(permitted.answer, ask), permitted.answer(ask)
        for cache in filter(is_cache, self._sandbox.objects):
            probes[cache] = _is_uncleared(cache), True
        return probes

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a call under this watch."""
        context, before = copy_context(), _switches(copy_context())
        with uncollected():  # The collector's callbacks would seem to be the function's calls.
            result = context.run(self._watched, fn, args, kwargs)
        if _switches(context) != before:
            cause = "it leaves a context variable, the grad mode or autocast changed"
            self.stop(cause, site=self._sandbox.start)
        return result

    def _watched(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(fn, BuiltinFunctionType):
            self._check_c_call(fn)
        theirs = cpython.current_profiler()
        cpython.set_profiler(None, None)
        sys.setprofile(self._on_event)
        try:
            return fn(*args, **kwargs)
        finally:
            sys.setprofile(None)
            cpython.set_profiler(*theirs[:2])

    @contextlib.contextmanager
    def in_backward(self, kind: type) -> Iterator[None]:
        """Around a Function's backward, whose changes a compiled call would make too early."""
        with LookingAway():
            is_first = kind not in self._backwards
            self._backwards.add(kind)
            before = self._sandbox.look() if is_first else None
        yield
        with LookingAway():
            if before is not None and self._sandbox.has_changed(before):
                self.stop("the backward of a custom autograd.Function changes an object")

    def site(self) -> Site | None:
        """The innermost instruction of the user's that is running."""
        if self.failure is not None:
            raise self.failure
        frame: FrameType | None = cpython.frame_at(1)
        while frame is not None and id(frame.f_code) not in self._users:
            frame = frame.f_back
        return None if frame is None else Site(frame.f_code, frame.f_lasti)

    def is_watching(self, frame: FrameType) -> bool:
        """Whether this is the user's code, in this run."""
        return id(frame.f_code) in self._users and running_watch() is self

    def torch_call(self) -> Site | None:
        """The site of a torch call that is about to run."""
        self._sandbox.note_torch_call(site := self.site())
        return site

    def stop(self, cause: str, cure: str = OUTSIDE, site: Site | None = None) -> NoReturn:
        self.failure = self.failure or Stopped(refusal(cause, site or self.site(), cure))
        raise self.failure

    def pin(self, value: Any) -> None:
        """The plan will hold this object, so it is for no other that merely looks alike."""
        if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor):
            self._sandbox.reach.pinned.add(id(value))

    def generator(self, given: torch.Generator | None, device: Any) -> torch.Generator:
        """The one that a draw uses, which is put back as it was after the run."""
        if given is None:
            device = torch.device(device or "cpu")
            if device.type == "cpu":
                return self._sandbox.borrow(torch.default_generator)
            index = torch.cuda.current_device() if device.index is None else device.index
            return self._sandbox.borrow(torch.cuda.default_generators[index])
        for known in self._sandbox.generators():
            if internals.same_generator(known, given):
                return self._sandbox.borrow(known)
        self.stop("this draws from a generator that is made in the function", "Pass it in.")

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            entry = self._actions.get(id(frame.f_code)) or self._classify(frame)
            if entry[1] is not None:
                entry[1](frame)
        elif event == "c_call" and id(frame.f_code) not in self._ours:
            self._check_c_call(arg)
            if (arg is id or arg is hash) and id(frame.f_code) in self._users:
                self._note_identity(frame)
        elif event == "return" and self.on_return and id(frame.f_code) in self._users:
            self.on_return(frame)

    def _check_c_call(self, fn: Any) -> None:
        owner = permitted.owner_of(fn)
        key = fn if owner is None else (type(owner), fn.__qualname__)
        if key not in self._permitted:
            if internals.is_unseen_apply(owner):
                cause = "this torch hides a call of an `apply` that was kept under another name"
                self.stop(cause, f"Call it as `{owner.__name__}.apply(...)`.")
            if not permitted.may_call(fn, owner):
                self._refuse(fn.__name__)
            self._permitted.add(key)
            if owner is None and internals.QUESTIONS.match(fn.__name__):
                self.questions.add(fn)
        self._sandbox.note_call(fn, owner)

    def _note_identity(self, frame: FrameType) -> None:
        """If the object cannot be told, all count, and then a new tensor needs a new recording."""
        if (name := cpython.sole_variable(frame)) is None:
            self._sandbox.reach.reads_identities = True
        else:
            self._sandbox.reach.pinned.add(id(frame.f_locals[name]))

    def _refuse(self, name: str) -> NoReturn:
        self.stop(f"it calls `{name}`, {permitted.objection(name)}")

    def _classify(self, frame: FrameType) -> tuple[CodeType, Action]:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        action: Action = None
        if self._sandbox.is_cached(code) or code is cpython.FINDS_MODULE:
            action = self._pause
        elif not is_library(module):
            self._users.add(id(code))
            self._guarded(self._sandbox.admit, code, frame.f_globals)
            if (name := permitted.hidden_call(code, self._sandbox.objects)) is not None:
                self._refuse(name)
        elif permitted.is_own_op(module, code):
            action = self._skip
        elif not permitted.may_run(module, code) or code is cpython.EMITS_LOG_MESSAGE:
            self._refuse(code.co_qualname if module != "logging" else "logging")
        elif module.startswith("loopgrad."):
            self._ours.add(id(code))
        elif code is cpython.READS_VARIABLE:
            action = self._note_variable
        elif code is logging.Logger.isEnabledFor.__code__:
            action = self._note_level
        elif code.co_name == "import_module":
            action = self._note_import
        if is_library(module) and id(code) not in self._ours:
            self._sandbox.note_stores(code, is_users=False)
        self._actions[id(code)] = code, action
        return code, action

    def _guarded(self, step: Callable[..., Any], *args: Any) -> None:
        """What the sandbox refuses must not be caught by the user's code either."""
        try:
            with internals.without_torch_function():
                step(*args)
        except Stopped as stopped:
            self.failure = self.failure or stopped
            raise

    def _note_variable(self, frame: FrameType) -> None:
        name = cpython.argument(frame, 1)
        self.probes[name] = (ask := functools.partial(os.environ.get, name)), ask()

    def _note_level(self, frame: FrameType) -> None:
        key = logger, level = frame.f_locals["self"], frame.f_locals["level"]
        self.probes[key] = (ask := functools.partial(logger.isEnabledFor, level)), ask()

    def _note_import(self, frame: FrameType) -> None:
        name, package = frame.f_locals["name"], frame.f_locals["package"]
        self._guarded(self._sandbox.admit_module, name, package)

    def _pause(self, frame: FrameType) -> None:
        """An import, or a helper that is not cached yet, happens once. So it happens for real."""
        is_import = frame.f_code is cpython.FINDS_MODULE
        if is_import and cpython.argument(frame, 0) in sys.modules:
            return self._skip(frame)
        if any(isinstance(x, torch.Tensor) for x in frame.f_locals.values()):
            self.stop(f"`{frame.f_code.co_name}` would keep a tensor in its cache")
        with internals.without_torch_function():
            before = self._sandbox.look()

        def resume(result: Any) -> None:
            self.is_paused = False
            self.is_settled &= is_import and result is None  # A failed import fails each time.
            self._guarded(self._sandbox.keep_changes, before, None if is_import else result)

        self.is_paused = True
        return self._skip(frame, resume)

    def _skip(self, frame: FrameType, resume: Callable[[Any], None] | None = None) -> None:
        """Watch no Python until this frame returns."""

        def on_event(at: FrameType, event: str, arg: Any) -> None:
            if at is frame and event == "return":
                sys.setprofile(self._on_event)
                if resume is not None:
                    resume(arg)

        sys.setprofile(on_event)


def running_watch() -> Watch | None:
    """The one that is watching this thread."""
    owner = getattr(sys.getprofile(), "__self__", None)
    return owner if type(owner) is Watch else None


def _is_uncleared(cache: Any) -> Callable[[], bool]:
    """Clearing a cache sets its counts back."""
    hits, misses, *_ = cache.cache_info()
    return lambda: (now := cache.cache_info()).hits >= hits and now.misses >= misses


class LookingAway:
    """Around a front end's own work. A profiler of the user's is left alone."""

    def __enter__(self) -> None:
        self._profile = profile = sys.getprofile()
        self._is_ours = type(getattr(profile, "__self__", None)) is Watch
        if self._is_ours:
            sys.setprofile(None)

    def __exit__(self, *_: Any) -> None:
        if self._is_ours:
            sys.setprofile(self._profile)


def _switches(context: Context) -> tuple[Any, ...]:
    identities = {variable: id(value) for variable, value in context.items()}
    return torch.is_grad_enabled(), autocast_dtypes(), identities
