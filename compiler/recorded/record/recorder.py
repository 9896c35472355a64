"""Log a function's ATen calls, and each thing about a tensor that its Python has looked at.

A dispatch mode sees the calls. It sits below autograd, and misses whatever reads a tensor with no
dispatch, so a function mode and an intercept of `autograd.Function` sit above it.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.errors import OUTSIDE, Site
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.ir import primitives
from loopgrad.compiler.ir.aten import Aten, aten, flat_results, written
from loopgrad.compiler.ir.contexts import Context
from loopgrad.compiler.ir.graphs import Call, Meta, Op, Value
from loopgrad.compiler.ir.kernels import JaxCall, intercepting_jax
from loopgrad.compiler.ir.primitives import Outcome
from loopgrad.compiler.recorded.record.log import Applied, Log
from loopgrad.compiler.recorded.record.numbers import Number, Numbers
from loopgrad.compiler.recorded.record.selections import Selections
from loopgrad.compiler.recorded.record.tensors import Tensors
from loopgrad.compiler.sizes import Point, Scheme
from loopgrad.compiler.trees import leaves, replace
from loopgrad.compiler.watching import tensor_uses
from loopgrad.compiler.watching.modes import DispatchMode, FunctionMode
from loopgrad.compiler.watching.spellings import spelling
from loopgrad.compiler.watching.watch import LookingAway, Watch
from loopgrad.interop import torch_internals as internals

MOST_CALLS = 300_000
_CALLS_BETWEEN_LOOKS = 64
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Probe(NamedTuple):
    """How to record a call at other sizes than its own."""

    scheme: Scheme
    point: Point
    changing: set[Hashable]  # the reads of sizes that are known to differ between probes


class Recorder:
    def __init__(self, watch: Watch, budget: Budget, state: State, probe: Probe | None) -> None:
        self.log, self._watch, self._budget = Log(is_probe=probe is not None), watch, budget
        changed = probe.scheme.tensors_at(probe.point, state) if probe else {}
        resized = {id(state.arrays[position]): about for position, about in changed.items()}
        self.tensors, self._selections = Tensors(self.log, resized), Selections()
        self.numbers = probe and Numbers(watch, probe.changing, self._add_here, self._expect)
        self._calls = self.log.calls  # or those of the Function that is running
        self._site: Site | None = None
        self._function: str | None = None  # the name of the torch function that is running
        self._indices: list[Tensor] = []  # the 0-d tensors in its index
        self._has_mask = False  # It assigns through one.
        self._index: Call | None = None  # the read of one, for the `select` that follows it
        self._is_in_function = self._calls_are_backward = False  # a custom one
        self._may_record = torch.is_grad_enabled()
        self._lent: list[tuple[Tensor, Tensor, Site | None]] = []  # NumPy's memory, and a copy

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with (
            internals.intercepting_functions(self._on_apply),
            intercepting_jax(self._on_jax),
            FunctionMode(self._on_function),
            DispatchMode(self._on_dispatch),
            self.numbers.following() if self.numbers else contextlib.nullcontext(),
        ):
            yield
        for tensor, copy, site in self._lent:
            if not torch.allclose(tensor, copy, 0, 0, equal_nan=True):
                cause = "a NumPy array shares its memory with this tensor, and one of them changes"
                self._watch.stop(cause, "Clone the tensor.", site)

    def result(self, tensor: Tensor) -> Value:
        """The value of a tensor that outlives the run."""
        self._selections.measure(value := self.value_of(self.tensors.swap(tensor)))
        return value

    def finish(self) -> None:
        self._selections.settle()
        self.log.unversioned = self.tensors.unversioned()

    def value_of(self, tensor: Tensor) -> Value:
        """The tensor's value, as one of its uses."""
        value = self.tensors.find(tensor)
        if value is None:  # It has come past the function mode.
            if self._function == "detach.default" or not tensor.requires_grad:
                return self.value_of(self.tensors.swap(tensor))
            self._stop("this uses a tensor where its gradient cannot be followed")
        if tensor.requires_grad and value not in self.log.live:
            self.log.live.add(value)
            base = internals.base_of(tensor)
            if tensor.is_leaf and (base is tensor or not base.requires_grad):
                self.log.live.remove(value)
                self._add(primitives.LEAF, (value,), (value := self.tensors.add(tensor),))
                self.log.live.add(value)
        return value

    def _stop(self, cause: str, cure: str = OUTSIDE) -> NoReturn:
        self._watch.stop(cause, cure, self._site)

    def _add(self, op: Op, args: tuple[Any, ...], outs: tuple[Any, ...] = ()) -> Call:
        self._calls.append(call := Call(op, args, outs, self._site, torch.is_grad_enabled()))
        self.log.count += 1
        if not self.log.count % _CALLS_BETWEEN_LOOKS:
            self._budget.check()
            if self.log.count > MOST_CALLS:
                cause = f"it makes more than the limit of {MOST_CALLS:,} torch calls"
                self._stop(cause, "Call it on a part of the sequence at a time.")
        return call

    def _add_here(self, op: Op, args: tuple[Any, ...], outs: tuple[Any, ...]) -> None:
        self._site = self._watch.site()
        self._add(op, args, outs)

    def _expect(self, op: Op, value: Value, seen: Any) -> Call:
        if self._is_in_function:
            self._stop("a custom autograd.Function reads a tensor's values", "Use torch.where.")
        self.log.outcomes.append(outcome := Outcome(len(self.log.outcomes), seen))
        return self._add(op, (value, outcome))

    def _read(self, tensor: Tensor) -> Call:
        with internals.outside_transforms():
            seen = tensor.tolist()
        self._selections.measure(value := self.value_of(tensor))
        return self._expect(primitives.EXPECT, value, seen)

    def _on_function(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._watch.is_paused:
            return fn(*args, **kwargs)
        name = tensor_uses.name_of(fn)
        if self.numbers is None:
            return self._call(name, fn, args, kwargs)
        with self.numbers.passing((args, kwargs)) as (args, kwargs):
            if name not in tensor_uses.SIZES:
                return self._call(name, fn, args, kwargs)
            answer = self._call(name, fn, replace(args, self.tensors.swap), kwargs)
            return answer if name == "__len__" else self.numbers.read(name, answer)

    def _call(self, name: str, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        watch = self._watch
        if name in tensor_uses.SIZES or name in tensor_uses.PROPERTIES:
            if name in tensor_uses.SIZES and args and isinstance(args[0], Tensor):
                self._selections.measure(self.tensors.find(args[0]))
            return fn(*args, **kwargs)
        self._site, self._function = watch.torch_call(), name
        try:
            is_callers = bool(args) and isinstance(args[0], Tensor)
            is_callers = is_callers and self.tensors.find(args[0]) is None
            if cause := tensor_uses.objection(name, args, kwargs, is_callers):
                self._stop(cause)
            args, kwargs = replace((args, kwargs), self.tensors.swap)
            for tensor in tensor_uses.read_unseen(name, args, kwargs):
                self._read(tensor)
            self._indices = tensor_uses.scalar_indices(name, args)
            self._has_mask = name == "__setitem__" and tensor_uses.is_mask(args[1])
            first = len(self._calls)
            result = spelling(name, fn, args, kwargs)(*args, **kwargs)
            if self._selections and name not in ("__setitem__", "to", "type_as"):
                given = map(self.tensors.find, leaves((args, kwargs), Tensor))
                self._selections.measure_unused(given, self._calls[first:])
            return self.tensors.swap_back(result)
        finally:
            self._function, self._indices, self._has_mask = None, [], False

    def _on_dispatch(self, overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._watch.is_paused or overload.namespace == "profiler":
            return overload(*args, **kwargs)
        op = aten(overload, len(args), tuple(kwargs))
        if self._function is None:
            self._site = self._watch.site()
        given = (*args, *kwargs.values())
        if op.name == "lift_fresh":
            return self._constant(given[0])
        values = self._as_values(given)
        values = self.numbers.in_operands(op, values) if self.numbers else values
        if op.writes or op.is_ordered or torch.is_inference_mode_enabled():
            self._check_effects(op, given)
        if torch.is_grad_enabled() and not (self._may_record or self._is_in_function):
            self._stop("gradients are turned on inside a call that has them off")
        try:
            result = overload(*args, **kwargs)
        except Exception:
            self._watch.has_raised = True  # Other data might not, so it must not be caught.
            raise
        if op.name == "_local_scalar_dense":
            read = self._read(given[0])
            self._index = read if any(given[0] is x for x in self._indices) else None
        else:
            self._log_call(op, given, values, result)
        return result

    def _as_values(self, args: Any) -> tuple[Any, ...]:
        return tuple([
            self.value_of(x) if isinstance(x, Tensor)
            else self._as_values(x) if type(x) is list else x
            for x in args
        ])  # fmt: skip

    def _check_effects(self, op: Aten, given: tuple[Any, ...]) -> None:
        if torch.is_inference_mode_enabled():
            self._stop("`inference_mode` hides what a call does", "Use `torch.no_grad()` there.")
        if op.name.startswith(("c10d", "_c10d")) or op.name in ("_print", "set", "resize_as"):
            self._stop(f"`{op.name}` has a side effect, which a compiled call could not repeat")
        if op.is_random and self._is_in_function and self._calls_are_backward:
            self._stop("the backward of a custom autograd.Function draws random numbers")
        for position in written(op, given):
            target = given[position]
            if not isinstance(target, Tensor) or self.tensors.find(target) is None:
                self._stop(f"`{op.name}` writes to tensors in a way that cannot be followed")
        if op.is_random:
            device = next((x.device for x in given if isinstance(x, Tensor)), None)
            named = op.bind(given)
            generator = self._watch.generator(named.get("generator"), named.get("device") or device)
            if generator not in self.log.generators:
                self.log.generators.append(generator)

    def _constant(self, tensor: Tensor) -> Tensor:
        """A tensor that was made from Python's or NumPy's data."""
        with internals.outside_transforms():
            copy = tensor.clone()
        self.log.constants[self.tensors.add(tensor)] = copy
        if not tensor.untyped_storage().resizable():
            self._lent.append((tensor, copy, self._site))
        return tensor

    def _log_call(self, op: Aten, given: Any, values: tuple[Any, ...], result: Any) -> None:
        if self._has_mask and op.name == "view" and self._selections.holds(values[0]):
            # Assignment drops the axis if one row is picked.
            self.tensors.rename(result, values[0])
            return
        results, outs = flat_results(result), list[Any]()
        if op.writes and op.is_view:  # as `squeeze_`, after which the tensor is a view of itself
            if self.tensors.swap_back(given[0]) is not given[0]:
                self._stop(f"`{op.name}_` changes a tensor of the caller's")
        elif op.writes:
            targets = [(given[i], values[i]) for i in written(op, given)]
            if any(target.shape != value.shape for target, value in targets):
                self._stop("this resizes a tensor", "Make it at its full size.")
            results = [y for y in results if not any(y is target for target, _ in targets)]
        for y in results:
            if isinstance(y, Tensor):
                outs.append(self.tensors.add(y))
            elif y is None:
                outs.append(None)
            elif type(y) in _NUMBER_DTYPES:
                outs.append(Value(Meta((), _NUMBER_DTYPES[type(y)], torch.device("cpu"), True)))
            else:
                self._stop(f"`{op.name}` gives a {type(y).__name__}")
        is_autograds = self._is_in_function and self._function in (None, "detach.default")
        if op.name == "detach" and is_autograds:  # A saved tensor comes back with its history.
            op = aten(torch.ops.aten.alias.default, 1, ())
        last = self._calls[-1] if self._calls else None
        if op.name == "select" and last and last is self._index and last.args[1].value == values[2]:
            self._calls.pop()
            self.log.outcomes.pop()
            values = (*values[:2], last.args[0])
        self._selections.follow(op, self._add(op, values, tuple(outs)))
        for out, y in zip(outs, results, strict=True):
            if out is not None and out.meta.is_number:
                self._expect(primitives.EXPECT, out, y)
            elif out is not None and op.has_dynamic_shape and tensor_uses.is_selection(op, values):
                self._selections.add(op, self._expect(primitives.EXPECT_SHAPE, out, out.shape))

    def _on_jax(self, op: JaxCall, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._watch.is_paused:
            return op.run(*tensors)
        self._site, tensors = self._watch.torch_call(), [*map(self.tensors.swap, tensors)]
        values, self._watch.is_paused = tuple(map(self.value_of, tensors)), True
        try:
            results = op.run(*tensors)
        finally:
            self._watch.is_paused = False
        self._selections.follow(op, self._add(op, values, tuple(map(self.tensors.add, results))))
        return results

    def _on_apply(self, kind: Any, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A custom Function. Its backward is run at once, so as to be recorded too."""
        if self._watch.is_paused or self._is_in_function:
            return apply(*args, **kwargs)
        site, outer = self._watch.site(), self._calls
        with LookingAway(), internals.without_torch_function():
            args = [self.tensors.swap(x) for x in args]
            operands = tuple(self.value_of(x) for x in args if isinstance(x, Tensor))
            has_backward = torch.is_grad_enabled() and internals.any_requires_grad(*args)
        if not has_backward:
            return apply(*args, **kwargs)
        self._calls, self._is_in_function = (forward := list[Call]()), True
        try:
            result = apply(*args, **kwargs)
            with LookingAway(), internals.without_torch_function():
                returned = result if isinstance(result, tuple) else (result,)
                tensors = [y for y in returned if isinstance(y, Tensor)]
                differentiable = tuple(y.requires_grad for y in tensors)
                results = [self.value_of(y) for y in tensors]
                context = self._context(kind, args, returned)
            self._calls, self._calls_are_backward = (backward := list[Call]()), True
            cotangents, gradients = self._run_backward(returned, args)
        finally:
            self._calls, self._is_in_function, self._calls_are_backward = outer, False, False
        with LookingAway(), internals.without_torch_function():
            op = Applied(
                name=kind.__name__,
                forward=forward,
                results=results,
                differentiable=differentiable,
                backward=backward,
                cotangents=cotangents,
                gradients=gradients,
                context=context,
            )
            self._site = site
            self._selections.follow(
                op, self._add(op, operands, tuple(map(self.tensors.add, tensors)))
            )
        return result

    def _context(self, kind: Any, args: Any, returned: Any) -> Context:
        def held(x: Any) -> Any:
            if self.numbers and leaves([*x] if type(x) is torch.Size else x, Number):
                self.numbers.give_up("by a custom autograd.Function")
            self._watch.pin(x)
            return self.value_of(self.tensors.swap(x)) if isinstance(x, Tensor) else x

        nodes: list[Any] = [y.grad_fn for y in returned if getattr(y, "requires_grad", False)]
        names = ("saved_tensors", "needs_input_grad")
        attributes = vars(nodes[0]) | {x: getattr(nodes[0], x) for x in names} if nodes else {}
        are_tensors = (tuple(isinstance(x, Tensor) for x in part) for part in (args, returned))
        return Context(kind, replace(attributes, held), *are_tensors)

    def _run_backward(self, returned: Any, args: Any) -> tuple[list[Value], list[Value | None]]:
        with LookingAway(), internals.without_torch_function():
            live = [y for y in returned if isinstance(y, Tensor) and y.requires_grad]
            with internals.outside_transforms():
                zeros = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in returned]
            pairs = [(g, y) for g, y in zip(zeros, returned, strict=True) if g is not None]
            cotangents = [self.tensors.add(g) for g, y in pairs if y.requires_grad]
            for g in (g for g, y in pairs if not y.requires_grad):
                self._constant(g)
            if not live:
                return [], [None] * len(leaves(args, Tensor))
            node: Any = live[0].grad_fn
        with (
            self._watch.in_backward(type(node)),
            torch.autocast(live[0].device.type, enabled=False),
        ):
            given = node.apply(*zeros)
        with LookingAway(), internals.without_torch_function():
            given = given if isinstance(given, tuple | list) else (given,)
            with internals.outside_transforms():
                if self.numbers and any(g.any() for g in leaves(given, Tensor)):
                    self._stop(
                        "a custom backward makes a gradient of zeros, so it cannot be padded"
                    )
            pairs = [(x, g) for x, g in zip(args, given, strict=False) if isinstance(x, Tensor)]
            return cotangents, [
                None if g is None or not x.requires_grad else self.value_of(self._fitted(g, x))
                for x, g in pairs
            ]

    def _fitted(self, gradient: Tensor, x: Tensor) -> Tensor:
        """As autograd's engine takes it."""
        return self.tensors.swap(gradient).sum_to_size(x.shape).to(x.dtype)
