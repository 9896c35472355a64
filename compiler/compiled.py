"""`compile`: a function with a cache of plans, guarded by the state that each was traced in."""

import collections
import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from loopgrad.compiler import hooks
from loopgrad.compiler.errors import Site, refusal
from loopgrad.compiler.execute import execute
from loopgrad.compiler.plan import Plan, make_plan
from loopgrad.compiler.state import State, capture
from loopgrad.compiler.trace import trace
from loopgrad.compiler.tracer import is_tracing
from loopgrad.interop.bridge import pickled_name
from loopgrad.interop.torch_internals import outside_transforms

_MOST_PLANS = 32
_COMPILES_BEFORE_WARNING = 8

# A trace changes the caller's objects until it is undone, so no walk may run beside it.
_lock = threading.RLock()


def compile(fn: Callable[..., Any] | None = None, through_numpy: bool = False) -> Any:
    """Turn a function of nested loops over tensors into one differentiable, jitted op.

    Its results, writes, exceptions and gradients are those of the Python function; what cannot
    be kept so raises `CompileError`. With `through_numpy`, gradients also survive `.numpy()` and
    `.item()`. Use it as `@compile`, `@compile(through_numpy=True)` or `compile(fn)`; there are
    examples in `docs/compile.md`.
    """
    if fn is None:
        return functools.partial(compile, through_numpy=through_numpy)
    if not callable(fn) or isinstance(fn, type | torch.nn.Module):
        raise TypeError(
            f"`fn` is a {type(fn).__name__}. Pass a function or a method, such as a layer's `forward`."
        )
    return Compiled(fn.py_func if isinstance(fn, Compiled) else fn, through_numpy)


class Compiled:
    """What `compile` returns. It binds as a method does."""

    def __init__(self, fn: Callable[..., Any], through_numpy: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.py_func, self.through_numpy = fn, through_numpy
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._parameters = [
            p.name for p in inspect.signature(fn).parameters.values() if p.kind in positional
        ]
        self._names: set[str] = set()
        self._plans: collections.deque[tuple[int, Any, Plan]] = collections.deque(
            maxlen=_MOST_PLANS
        )
        self._changes: collections.Counter[str] = collections.Counter()
        self._reported: set[Site] = set()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickled_name(self) or (compile, (self.py_func, self.through_numpy))

    def __repr__(self) -> str:
        return f"loopgrad.compile({self.py_func!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # The guards are ours, so this is a graph break.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if is_tracing():
            return hooks.callee(self)(*args, **kwargs)
        return execute(*self.plan(args, kwargs))

    def plan(self, args: Any, kwargs: Any) -> tuple[Plan, State]:
        """The plan for these arguments, compiled if no cached one fits."""
        names = [
            *self._parameters,
            *(f"*args[{i}]" for i in range(len(args) - len(self._parameters))),
        ]
        named = dict(zip(names, args, strict=False)) | {
            f"{name}": value for name, value in kwargs.items()
        }
        with _lock:
            state = capture(self.py_func, named, self._names)
            key = len(args), _torch_settings(), *state.key
            hashed = hash(key)
            for i, (other_hash, other, plan) in enumerate(self._plans):
                if other_hash == hashed and other == key and not _steered_elsewhere(plan, state):
                    del self._plans[i]
                    break
            else:
                with outside_transforms():
                    plan = make_plan(trace(self.py_func, args, kwargs, state, self.through_numpy))
                self._check_undone(state, capture(self.py_func, named, self._names))
                self._report(plan, key, state)
            if plan.error is None:  # A raised exception has the frames of this call only.
                self._plans.appendleft((hashed, key, plan))
        return plan, state

    def _check_undone(self, before: State, after: State) -> None:
        if before.key != after.key:
            raise refusal(
                f"the function has changed `{_first_change(before.key, after.key, after)}` in a "
                "way that cannot be undone or repeated",
                Site(before.codes[0], 0) if before.codes else None,
                "Change it outside the compiled function.",
            )

    def _report(self, plan: Plan, key: Any, state: State) -> None:
        new = [site for site in plan.cuts if site not in self._reported]
        self._reported.update(new)
        if new:
            where = "\n".join(map(str, new))
            _warn(
                f"The gradient is cut where a tensor goes to NumPy or Python:\n{where}\n"
                "To keep it, use loopgrad.compile(through_numpy=True)."
            )
        if not self._plans:
            return
        _, last_key, last = self._plans[0]
        if last_key == key:
            changed = f"the values in `{_steered_elsewhere(last, state)}`"
        elif last_key[2:] == key[2:]:
            changed = "torch's grad mode, autocast or default dtype"
        else:
            changed = f"`{_first_change(last_key[2:], key[2:], state)}`"
        self._changes[changed] += 1
        if self._changes.total() + 1 == _COMPILES_BEFORE_WARNING:
            ((culprit, _),) = self._changes.most_common(1)
            _warn(
                f"{getattr(self, '__qualname__', self)} has been compiled {_COMPILES_BEFORE_WARNING} "
                f"times, mostly for a change in {culprit}. Keep shapes fixed, pass a number that "
                "changes as a tensor, and use torch.where in place of a branch on data."
            )


def _torch_settings() -> Any:
    autocast = [
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    ]
    return torch.is_grad_enabled(), torch.get_default_dtype(), *autocast


def _steered_elsewhere(plan: Plan, state: State) -> str | None:
    """The name of an input whose values are not those that the plan's indices or branches used."""
    changed = (state.paths[p] for p, values in plan.steering.items() if state.bytes_of(p) != values)
    return next(changed, None)


def _first_change(old: Any, new: Any, state: State) -> str:
    pairs = zip(old, new, state.labels, strict=False)
    return next((label for a, b, label in pairs if a != b), state.labels[-1])


def _warn(message: str) -> None:
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals["__name__"].startswith(("loopgrad.", "torch.")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
