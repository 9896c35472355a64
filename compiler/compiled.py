"""`compile`: a function with a cache of plans, guarded by the state that each was traced in."""

import collections
import contextlib
import functools
import inspect
import math
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch

from loopgrad.compiler import hooks
from loopgrad.compiler.emit import Target
from loopgrad.compiler.errors import Site, refusal
from loopgrad.compiler.execute import execute
from loopgrad.compiler.plan import Plan, make_plan
from loopgrad.compiler.schedule import Sizes
from loopgrad.compiler.state import NewName, State, capture
from loopgrad.compiler.trace import Trace, trace
from loopgrad.compiler.tracer import Choices, is_tracing
from loopgrad.compiler.trees import leaves
from loopgrad.interop.naming import pickled_name
from loopgrad.interop.torch_internals import outside_transforms

_MOST_VARIANTS = 32
# Above this many values, a function is first taken to be called with the same indices again.
_MOST_REPLANNED = 1 << 22
_COMPILES_BEFORE_WARNING = 8
# A traced step takes about as long as this many eager ones. A short trace is not worth a warning.
_STEP_COST, _MOST_QUIET_STEPS = 4, 2000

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
            f"`fn` is a {type(fn).__name__}. Pass a function or a method, such as a layer's "
            "`forward`."
        )
    return Compiled(fn.py_func if isinstance(fn, Compiled) else fn, through_numpy)


@dataclass
class _Variant:
    """The plans for one key. They differ in the values that indices and branches have read."""

    key: Any
    hashed: int
    fixed: Plan | None = None  # Its tables are part of its program.
    latest: Plan | None = None  # Its tables are padded, and passed to a program in `padded`.
    padded: Target = field(default_factory=lambda: Target(Sizes(padded=True)))
    choices: Choices = field(default_factory=Choices)


class Compiled:
    """What `compile` returns. It binds as a method does."""

    # The guards walk `__dict__`, which is left to the user's attributes.
    __slots__ = (
        "__dict__", "__weakref__", "_changes", "_is_known_slow", "_names", "_parameters",
        "_reported", "_variants", "py_func", "through_numpy",
    )  # fmt: skip

    def __init__(self, fn: Callable[..., Any], through_numpy: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.py_func, self.through_numpy = fn, through_numpy
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._parameters = [
            p.name for p in inspect.signature(fn).parameters.values() if p.kind in positional
        ]
        self._names: set[str] = set()
        self._variants: list[_Variant] = []  # the latest first
        self._changes: collections.Counter[str] = collections.Counter()
        self._reported: set[Site] = set()
        self._is_known_slow = False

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
        """The plan for these arguments, made now if no cached one fits."""
        while True:
            with contextlib.suppress(NewName):
                return self._find_plan(args, kwargs)

    def _find_plan(self, args: Any, kwargs: Any) -> tuple[Plan, State]:
        extra = (f"*args[{i}]" for i in range(len(args) - len(self._parameters)))
        named = dict(zip((*self._parameters, *extra), args, strict=False)) | kwargs
        with _lock:
            state = capture(self.py_func, named, self._names)
            key = len(args), _torch_settings(), *state.key
            hashed = hash(key)
            found = (v for v in self._variants if v.hashed == hashed and v.key == key)
            variant = next(found, None) or _Variant(key, hashed)
            plans = (plan for plan in (variant.fixed, variant.latest) if plan)
            plan = next((plan for plan in plans if not _steered_elsewhere(plan, state)), None)
            if plan is None:
                plan = self._make_plan(variant, (args, kwargs), named, state)
            if plan.error is None:
                others = [v for v in self._variants if v is not variant]
                self._variants = [variant, *others[: _MOST_VARIANTS - 1]]
        return plan, state

    def _make_plan(self, variant: _Variant, call: Any, named: dict[str, Any], state: State) -> Plan:
        choices, compiled = variant.choices.copy(), variant.padded.executable.cache_info().misses
        with outside_transforms():
            traced = trace(self.py_func, call, state, choices, self.through_numpy)
            is_padded = bool(variant.fixed or variant.latest) or _expects_new_data(traced, named)
            plan = make_plan(traced, variant.padded if is_padded else Target(Sizes(padded=False)))
        self._check_undone(state, capture(self.py_func, named, self._names))
        self._report_cuts(plan)
        if variant.fixed or variant.latest:
            self._report_slow_trace(traced)
        if not is_padded or variant.padded.executable.cache_info().misses > compiled:
            self._count_compile(variant, state)
        # A raised exception has the frames of this call only, and has ruled out lanes for nothing.
        if plan.error is None and is_padded:
            variant.choices, variant.latest = choices, plan
        elif plan.error is None:
            variant.fixed = plan
        return plan

    def _check_undone(self, before: State, after: State) -> None:
        if before.key != after.key:
            raise refusal(
                f"the function has changed `{_first_change(before.key, after.key, after)}` in a "
                "way that cannot be undone or repeated",
                Site(before.codes[0], 0) if before.codes else None,
                "Change it outside the compiled function.",
            )

    def _report_cuts(self, plan: Plan) -> None:
        new = [site for site in plan.cuts if site not in self._reported]
        self._reported.update(new)
        if new:
            where = "\n".join(map(str, new))
            _warn(
                f"The gradient is cut where a tensor goes to NumPy or Python:\n{where}\n"
                "To keep it, use loopgrad.compile(through_numpy=True)."
            )

    def _report_slow_trace(self, traced: Trace) -> None:
        tracer = traced.tracer
        sequential = [site for site in tracer.iterations if site not in tracer.as_lanes]
        is_slow = tracer.steps > max(_MOST_QUIET_STEPS, tracer.eager_steps // _STEP_COST)
        if is_slow and sequential and tracer.steering and not self._is_known_slow:
            self._is_known_slow = True
            position, reader = next(iter(tracer.steering.items()))
            _warn(
                f"Each new value of `{tracer.state.paths[position]}` is traced again, because this "
                f"line reads it:\n{reader}\nThat is probably slower than the plain function, since "
                f"this loop is traced one iteration at a time:\n"
                f"{max(sequential, key=tracer.iterations.__getitem__)}\n"
                "loopgrad.explain says why. Keep counters and results in tensors, or use "
                "torch.where."
            )

    def _count_compile(self, variant: _Variant, state: State) -> None:
        if not self._variants:
            return
        last_key, key = self._variants[0].key, variant.key
        if last := variant.latest or variant.fixed:
            changed = f"the values in `{_steered_elsewhere(last, state)}`"
        elif last_key[2:] == key[2:]:
            changed = "torch's grad mode, autocast or default dtype"
        else:
            changed = f"`{_first_change(last_key[2:], key[2:], state)}`"
        self._changes[changed] += 1
        if self._changes.total() + 1 == _COMPILES_BEFORE_WARNING:
            ((culprit, _),) = self._changes.most_common(1)
            name = getattr(self, "__qualname__", self)
            _warn(
                f"{name} has been compiled {_COMPILES_BEFORE_WARNING} times, mostly for a change "
                f"in {culprit}. Keep shapes fixed, pass a number that changes as a tensor, and "
                "use torch.where in place of a branch on data."
            )


def _torch_settings() -> Any:
    autocast = [
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    ]
    return torch.is_grad_enabled(), torch.get_default_dtype(), *autocast


def _expects_new_data(traced: Trace, arguments: dict[str, Any]) -> bool:
    """An argument that steers is likely to change with each call, and an attribute is not."""
    tracer = traced.tracer
    if not tracer.steering:
        return False
    given = {id(leaf) for leaf in leaves(arguments, object)}
    steering = (tracer.state.arrays[position] for position in tracer.steering)
    size = tracer.log.size + sum(math.prod(x.region.shape) for x in traced.proxies)
    return size <= _MOST_REPLANNED and any(id(array) in given for array in steering)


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
