"""Python that a front end could imitate wrongly. Each case gives a function of one float tensor.

Nothing is checked against the plain function here, so a front end alone must be right or refuse.
"""

import abc
import argparse
import array
import collections
import contextlib
import copy
import dataclasses
import datetime
import functools
import itertools
import math
import operator
import os
import sys
import threading
import types

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
import zstandard
from torch import nn
from torch.utils.checkpoint import checkpoint

import checks
import loopgrad as lg
from checks import strict

pytestmark = [pytest.mark.usefixtures("unchecked"), pytest.mark.filterwarnings("ignore")]

N = 8
COMPILES, MAY_FALL_BACK = [], []


def compiles(case):
    COMPILES.append(case)
    return case


def may_fall_back(case):
    MAY_FALL_BACK.append(case)
    return case


def each(fn):
    """A loop whose iterations can run side by side."""

    def loop(x):
        out = torch.zeros_like(x)
        for i in range(len(x)):
            out[i] = fn(x, i)
        return out

    return loop


def observe(case, wrap, capsys):
    """Four calls. A case may also give a function that changes its state, and describes it."""
    torch.manual_seed(0)
    np.random.seed(0)
    made = case()
    fn, between = made if isinstance(made, tuple) else (made, lambda call: None)
    op, seen = wrap(fn), []
    for call in range(4):
        x = torch.linspace(1, 3, N, dtype=torch.float64, device=checks.DEVICE) + call / 7
        x = (x if call < 2 else x.round() - 2).requires_grad_()  # The last have zeros and signs.
        try:
            y = op(x)
        except (ArithmeticError, LookupError, ValueError) as error:
            seen.append(type(error).__name__)
        else:
            slope = (
                torch.autograd.grad(y.sum(), x, allow_unused=True)[0] if y.requires_grad else None
            )
            seen.append((y.tolist(), [0] * N if slope is None else slope.tolist()))
        seen.append(
            (between(call), capsys.readouterr().out, torch.rand(()).item(), np.random.rand())
        )
    return seen


def assert_alike(got, want):
    if isinstance(want, list | tuple):
        assert len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_alike(*pair)
    else:
        assert got == (pytest.approx(want, nan_ok=True) if isinstance(want, float) else want)


# Methods that Python calls by itself


class Tickets:
    count = 0

    @property
    def next(self):
        self.count += 1
        return self.count

    def __getitem__(self, step):
        self.count += step
        return self.count

    def __add__(self, step):
        return self[step]

    def __len__(self):
        return self.next

    def __bool__(self):
        return self.next % 3 == 0

    def __contains__(self, item):
        return self.next % 2 == 0

    def __float__(self):
        return float(self.next)

    def __index__(self):
        return self.next % N

    def __iter__(self):
        yield self.next

    def __getattr__(self, name):
        if name != "missing":
            raise AttributeError(name)
        return self.next


def counting(use):
    def case():
        tickets = Tickets()
        return each(lambda x, i: x[i] * use(tickets)), lambda call: tickets.count

    case.__name__ = f"counting at line {use.__code__.co_firstlineno}"
    return compiles(case)


counting(lambda t: t.next)
counting(lambda t: t[2])
counting(lambda t: t + 1)
counting(lambda t: len(t))
counting(lambda t: 2 if t else 3)
counting(lambda t: 1 in t)
counting(lambda t: float(t))
counting(lambda t: range(N)[t])
counting(lambda t: sum(t))
counting(lambda t: t.missing)
counting(lambda t: next(map(Tickets.__len__, [t])))
counting(lambda t: operator.attrgetter("next")(t))


@compiles
def property_that_asks_for_a_type():
    class Box:
        def __init__(self, value):
            self.value = value

        @property
        def doubled(self):
            return self.value * 2 if isinstance(self.value, torch.Tensor) else self.value

    return lambda x: Box(x + 1).doubled


@compiles
def property_under_a_branch_on_data():
    tickets = Tickets()

    def fn(x):
        out = x.clone()
        for i in range(N):
            if x[i] > 0:
                out[i] = x[i] * tickets.next
        return out

    return fn, lambda call: tickets.count


@compiles
def property_with_a_setter():
    class Scaled(nn.Module):
        @property
        def level(self):
            return self.raw * 2

        @level.setter
        def level(self, value):
            self.raw = value.detach() + 1

    layer = Scaled()

    def fn(x):
        layer.level = x
        return layer.level * x

    return fn, lambda call: layer.raw.tolist()


@compiles
def cached_property_that_a_branch_may_not_reach():
    class Lazy:
        @functools.cached_property
        def gain(self):
            return 3

    lazy = Lazy()

    def fn(x):
        out = x.clone()
        for i in range(N):
            if x[i] < 0:
                out[i] = x[i] * lazy.gain
        return out

    return fn, lambda call: dict(vars(lazy))


@compiles
def descriptor():
    class Counter:
        count = 0

        def __get__(self, instance, owner):
            self.count += 1
            return self.count

    class Holder:
        ticket = Counter()

    holder = Holder()
    return each(lambda x, i: x[i] * holder.ticket)


@compiles
def constructor_that_reads_a_changing_value():
    settings = {"gain": 1}

    class Point:
        def __init__(self, value):
            self.value = value * settings["gain"]

    point = Point(0)
    return lambda x: type(point)(x).value, lambda call: settings.update(gain=call + 2)


@compiles
def dataclass_with_a_check():
    @dataclasses.dataclass
    class Belief:
        mean: torch.Tensor
        notes: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            if not isinstance(self.mean, torch.Tensor):
                self.mean = 0

    return lambda x: dataclasses.replace(Belief(x * 2), mean=x * 3).mean


@compiles
def abstract_class_with_operators():
    class Number(abc.ABC):
        @abc.abstractmethod
        def __mul__(self, other): ...

    class Dual(Number):
        def __init__(self, a, b):
            super().__init__()
            self.a, self.b = a, b

        def __mul__(self, other):
            if torch.is_tensor(other.b):
                return Dual(self.a * other.a, self.a * other.b + self.b * other.a)
            return self

    return each(lambda x, i: (Dual(x[i], x[0]) * Dual(x[1], x[i])).b)


@compiles
def attribute_lookups_of_its_own():
    class Config:
        def __init__(self):
            self.width = 2

        def __getattribute__(self, name):
            return super().__getattribute__("width" if name == "alias" else name)

        def __setattr__(self, name, value):
            super().__setattr__(name, value + 1)

    config = Config()

    def fn(x):
        config.width = config.alias
        return x * config.alias

    return fn


@may_fall_back
def property_that_prints():
    class Loud:
        @property
        def gain(self):
            print("read")
            return 2

    loud = Loud()
    return lambda x: x * loud.gain


@may_fall_back
def constructor_that_draws():
    class Noisy:
        def __init__(self):
            self.gain = np.random.rand()

    return lambda x: x * Noisy().gain


@may_fall_back
def default_factory_that_draws():
    @dataclasses.dataclass
    class Noisy:
        gain: float = dataclasses.field(default_factory=np.random.rand)

    return lambda x: x * Noisy().gain


@may_fall_back
def finaliser():
    class Mortal:
        def __del__(self):
            print("gone")

    return lambda x: x * bool(Mortal())


# Functions that a library calls


def shout(value):
    print("called")
    return value


def doubled_if_tensor(value):
    return 2 * value if isinstance(value, torch.Tensor) else value


@compiles
def callbacks_that_ask_for_a_type():
    def add(a, b):
        return a + doubled_if_tensor(b)

    return lambda x: (
        functools.reduce(add, map(doubled_if_tensor, x)) + [*itertools.accumulate(x, add)][-2]
    )


@compiles
def decorators_of_torch():
    frozen = torch.no_grad()(doubled_if_tensor)
    exact = torch.autocast("cpu", enabled=False)(doubled_if_tensor)
    return lambda x: frozen(x + 1) * exact(x + 2)


@compiles
def context_manager_from_a_generator():
    settings = types.SimpleNamespace(gain=1, entries=0)

    @contextlib.contextmanager
    def loud():
        settings.gain, settings.entries = 5, settings.entries + 1
        yield
        settings.gain = 1

    def step(x, i):
        with loud():
            return x[i] * settings.gain * settings.entries

    return each(step), lambda call: dict(vars(settings))


def library_calling(use):
    case = lambda: lambda x: x * use(x)  # noqa: E731
    case.__name__ = f"callback at line {use.__code__.co_firstlineno}"
    return may_fall_back(case)


VECTORISED, DISPATCHED = np.vectorize(shout), functools.singledispatch(shout)
library_calling(lambda x: sum(map(shout, [1, 2])))
library_calling(lambda x: len([*map(print, "ab")]))
library_calling(lambda x: sorted([2, 1], key=shout)[0])
library_calling(lambda x: max([2, 1], key=shout))
library_calling(lambda x: int(np.apply_along_axis(shout, 0, np.arange(2))[1]))
library_calling(lambda x: int(VECTORISED(2)))
library_calling(lambda x: DISPATCHED(2))
library_calling(lambda x: torch.no_grad()(shout)(2))
library_calling(lambda x: checkpoint(torch.sin, x, use_reentrant=False))
library_calling(lambda x: torch.vmap(torch.sin)(x))
library_calling(lambda x: torch.autograd.grad((x**3).sum(), x, create_graph=True)[0])
library_calling(lambda x: datetime.datetime.now().year > 0)
library_calling(lambda x: torch.empty(N, device=x.device).exponential_())
library_calling(lambda x: torch.binomial(x.detach().abs() + 9, x.detach() * 0 + 0.5))
library_calling(lambda x: torch.distributions.Gamma(2.0, 1.0).sample())
library_calling(lambda x: float(scipy.sparse.random(3, 3, 0.9).sum()))


# Layers


class Twice(nn.Module):
    def forward(self, x):
        return 2 * x


def linear():
    return nn.Linear(N, N, device=checks.DEVICE, dtype=torch.float64)


@compiles
def sequential_that_holds_a_layer_twice():
    activation, layer = nn.Tanh(), linear()
    return nn.Sequential(layer, activation, layer, activation).forward


@compiles
def subclass_of_sequential_that_calls_up():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    layer = Residual(Twice(), linear())
    return lambda x: layer(x)


@compiles
def forward_replaced_on_the_instance():
    layer = Twice()
    return lambda x: layer(x), lambda call: setattr(layer, "forward", lambda x: call * x)


@compiles
def layer_with_a_call_of_its_own():
    class Shifted(Twice):
        def __call__(self, x):
            return super().__call__(x) + 1

    layer = Shifted()
    return each(lambda x, i: layer(x[i]))


@compiles
def method_that_torch_calls():
    class Scaled(nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(doubled_if_tensor(x), weight, bias)

    layer = Scaled(1, 1, 3, device=checks.DEVICE, dtype=torch.float64)
    return lambda x: layer(x[None] + 1)


@may_fall_back
def profiler_range_and_inference_mode():
    def fn(x):
        with torch.profiler.record_function("part"), torch.inference_mode():
            largest = x.max().item()
        return x * largest

    return fn


@compiles
def metaclass_and_subclass_of_partial():
    class Kind(type):
        pass

    class Bound(functools.partial, metaclass=Kind):
        pass

    bound = Bound(doubled_if_tensor)
    return lambda x: bound(x + 1)


@compiles
def layers_made_on_the_spot():
    return lambda x: nn.Softmax(0)(nn.ReLU()(x)) * x


def hooked(register):
    def case():
        layer, handles = nn.Sequential(linear()), []

        def between(call):
            if call == 1:
                handles.append(register(layer))
            if call == 2:
                handles.pop().remove()

        return lambda x: layer(x), between

    case.__name__ = f"hook at line {register.__code__.co_firstlineno}"
    return may_fall_back(case)


hooked(lambda layer: layer.register_forward_hook(lambda _, x, y: 2 * y))
hooked(lambda layer: layer[0].register_forward_pre_hook(lambda _, x: 2 * x[0]))
hooked(lambda layer: layer[0].register_full_backward_hook(lambda _, g, __: (3 * g[0],)))
hooked(lambda layer: nn.modules.module.register_module_forward_hook(lambda _, x, y: 2 * y))


@may_fall_back
def parametrisation():
    class Loud(nn.Module):
        def forward(self, weight):
            return shout(weight)

    layer = nn.utils.parametrize.register_parametrization(linear(), "weight", Loud())
    return lambda x: layer(x)


@may_fall_back
def layer_that_switches_modes():
    layer = Twice()
    return lambda x: layer.train(not layer.training)(x), lambda call: layer.training


# Autograd


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


@may_fall_back
def custom_function():
    apply = StraightThrough.apply
    return each(lambda x, i: apply(x[i]) + x[i])


@may_fall_back
def custom_function_behind_a_property():
    class Quantised:
        def __init__(self, x):
            self.x = x

        value = property(lambda self: StraightThrough.apply(self.x))

    return lambda x: Quantised(x).value + x


@may_fall_back
def gradient_of_a_parameter():
    weight = torch.ones((), dtype=torch.float64, requires_grad=True)

    def between(call):
        weight.grad = torch.tensor(call + 2.0, dtype=torch.float64)

    return lambda x: x if weight.grad is None else x * weight.grad.item(), between


def asking(use):
    case = lambda: lambda x: x * (1 + use(x, x[2:] * 1))  # noqa: E731
    case.__name__ = f"question at line {use.__code__.co_firstlineno}"
    return case


may_fall_back(asking(lambda x, y: y.is_leaf))
may_fall_back(asking(lambda x, y: y.grad_fn is None))
may_fall_back(asking(lambda x, y: x[2:].storage_offset()))
may_fall_back(asking(lambda x, y: x.data_ptr() == x[:1].data_ptr()))
may_fall_back(asking(lambda x, y: x[1:]._base is None))
may_fall_back(asking(lambda x, y: y._version))
may_fall_back(asking(lambda x, y: y.detach().unsqueeze_(0).dim()))
may_fall_back(asking(lambda x, y: y.__class__ is torch.Tensor))
may_fall_back(asking(lambda x, y: y.register_hook(lambda g: g) is None))
compiles(asking(lambda x, y: isinstance(y.cpu(), torch.DoubleTensor)))
compiles(asking(lambda x, y: y.is_complex() + y.element_size() + y.ndimension() + y.is_sparse))
compiles(asking(lambda x, y: np.isscalar(len(y)) + np.isscalar(y) + len(repr(x.shape))))
may_fall_back(asking(lambda x, y: copy.copy(y.detach()).sum() + copy.deepcopy([y.detach()])[0][0]))


@may_fall_back
def match_on_a_class():
    def fn(x):
        match x + 1:
            case torch.Tensor():
                return 2 * x
        return x

    return fn


@may_fall_back
def subclass_of_tensor():
    class Negating(torch.Tensor):
        @classmethod
        def __torch_function__(cls, fn, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = fn(*args, **kwargs or {})
                return -result if fn.__name__ == "mul" else result

    weight = torch.ones(N, dtype=torch.float64, device=checks.DEVICE).as_subclass(Negating)
    return lambda x: x * weight


@may_fall_back
def leaf_that_is_made_inside_and_kept():
    kept = []

    def fn(x):
        kept.append(torch.ones_like(x, requires_grad=True))
        return x * kept[-1]

    return fn


@may_fall_back
def grad_mode_left_changed():
    def fn(x):
        y = 2 * x
        torch.set_grad_enabled(False)
        return y.detach()

    def between(call):
        was = torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        return was

    return fn, between


@compiles
def results_that_are_views_of_each_other():
    kept = types.SimpleNamespace()

    def fn(x):
        kept.whole = x.detach() * 2
        kept.part = kept.whole[2:4]
        return x * 1

    def between(call):
        kept.part += 1
        return kept.whole.tolist()

    return fn, between


# Exceptions


def guarded(step):
    def safe(x, i):
        try:
            return step(x[i].detach().item()) * x[i]
        except (ValueError, ArithmeticError):
            return -x[i]

    case = lambda: each(safe)  # noqa: E731
    case.__name__ = f"except at line {step.__code__.co_firstlineno}"
    return may_fall_back(case)


guarded(lambda v: math.log(v))
guarded(lambda v: 1 / v)
guarded(lambda v: v**-2)
guarded(lambda v: math.exp(1000 * (1 - v)))
guarded(lambda v: (10.0 ** (1 - v)) ** 200)
guarded(lambda v: math.sin(1e308 * (2 - v) if v < 0 else v))


@may_fall_back
def error_that_is_suppressed():
    def step(x, i):
        with contextlib.suppress(ValueError):
            return math.sqrt(x[i].detach().item()) * x[i]
        return x[i]

    return each(step)


@may_fall_back
def except_around_what_only_a_stand_in_fails_at():
    def fn(x):
        try:
            return x * len(memoryview((x + 1).detach().cpu().numpy()))
        except TypeError:
            return x

    return fn


@may_fall_back
def except_around_a_refusal():
    def fn(x):
        with contextlib.suppress(Exception):
            x = shout(2 * x)
        return x

    return fn


@compiles
def errors_of_python_that_are_caught():
    def step(x, i):
        try:
            return x[i] * {1: 5}[i] * next(iter(()))
        except KeyError:
            return x[i]
        except StopIteration:
            return -x[i]
        finally:
            log.append(i)

    log = []
    return each(step), lambda call: log[:]


# State


def mutating(make, change, describe=list):
    def case():
        holder = make()

        def fn(x):
            change(holder)
            return x * 2

        return fn, lambda call: repr(describe(holder))

    case.__name__ = f"state at line {change.__code__.co_firstlineno}"
    return case


class Registry(collections.OrderedDict):
    def __getitem__(self, name):
        return super().__getitem__(name) + 1


class Doubling(list):
    def extend(self, items):
        super().extend(2 * item for item in items)

    def __iter__(self):
        return iter(self[::-1])


class Checked(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value + 1)


compiles(mutating(lambda: Registry(a=1), lambda h: h.update(b=h["a"]), dict.items))
compiles(mutating(lambda: Doubling([1, 2]), lambda h: h.extend([len(h)]), list.copy))
compiles(mutating(lambda: Checked(a=1), lambda h: operator.setitem(h, "a", h["a"]), dict))
compiles(mutating(lambda: {"a": 1, "b": 2}, lambda h: h.update([(k := min(h), h.pop(k))])))
compiles(
    mutating(lambda: collections.OrderedDict(a=1, b=2), lambda h: h.move_to_end(next(iter(h))))
)
compiles(mutating(lambda: collections.UserDict(a=[]), lambda h: h["a"].append(1), dict))
compiles(mutating(lambda: argparse.Namespace(log=[]), lambda h: h.log.append(1), vars))
compiles(mutating(lambda: collections.defaultdict(list), lambda h: h[len(h)], dict))
compiles(mutating(collections.Counter, lambda h: h.update("ab"), dict))
compiles(mutating(bytearray, lambda h: h.append(1)))
compiles(mutating(lambda: array.array("d"), lambda h: h.append(0.5)))
compiles(mutating(lambda: collections.deque([1], 2), lambda h: h.append(h[-1] + 1)))
may_fall_back(
    mutating(lambda: np.random.default_rng(0), lambda h: h.random(), lambda h: h.random())
)
may_fall_back(mutating(itertools.count, lambda h: next(h), next))
may_fall_back(mutating(lambda: [0], lambda h: (h.append(1), shout(1))))


@compiles
def iterator_that_is_held_in_a_list():
    def fn(x):
        out, streams = torch.zeros_like(x), [iter(range(N))]
        for i in range(N):
            (j,) = itertools.islice(streams[0], 1)
            out[i] = x[j] * i
        return out

    return fn


@may_fall_back
def object_of_an_extension_module():
    stream = zstandard.ZstdDecompressor().stream_reader(zstandard.compress(b"abcdefgh"))
    return lambda x: x * stream.tell(), lambda call: stream.read(1)


@may_fall_back
def scripted_layer():
    layer = checks.scripted(linear())
    return lambda x: layer(x)


@compiles
def cached_helper_of_plain_data():
    @functools.cache
    def order(n):
        return np.arange(n)[::-1].copy()

    def between(call):
        order(N)[0] = call

    return each(lambda x, i: x[order(N)[i]] * i), between


@compiles
def cached_recursion():
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    return each(lambda x, i: x[i] * fibonacci(5 * i))


@compiles
def cache_that_is_stale_and_then_cleared():
    gain = [1]

    @functools.cache
    def remembered():
        return gain[0]

    def between(call):
        gain[0] += 1
        if call == 1:
            remembered.cache_clear()

    return lambda x: x * remembered(), between


@may_fall_back
def cached_tensor():
    window = functools.cache(lambda n: torch.ones(n, dtype=torch.float64, device=checks.DEVICE))
    return lambda x: x * window(N), lambda call: window(N).mul_(2).tolist()


@may_fall_back
def cached_helper_that_counts():
    calls = []
    helper = functools.cache(lambda n: calls.append(n) or n)
    return lambda x: x * helper(2), lambda call: calls[:]


@may_fall_back
def cached_list_that_is_changed():
    log = functools.cache(lambda: [])
    return lambda x: x * (log().append(1) or len(log()))


@may_fall_back
def environment_variable():
    def between(call):
        os.environ["LOOPGRAD_TEST_GAIN"] = str(call)
        if call == 3:
            del os.environ["LOOPGRAD_TEST_GAIN"]

    return lambda x: x * int(os.environ["LOOPGRAD_TEST_GAIN"]), between


@may_fall_back
def module_found_by_its_name():
    def between(call):
        sys.modules[__name__].LATEST = call

    between(9)
    return (
        lambda x: (
            x * sys.modules["checks"].DEVICE.type.count("c") * vars(sys.modules[__name__])["LATEST"]
        ),
        between,
    )


@may_fall_back
def tensor_and_array_on_one_memory():
    values = np.zeros(N)
    tensor = torch.from_numpy(values)

    def fn(x):
        values[0] += 1
        return x * tensor.to(x.device)

    return fn


@compiles
def arrays_that_come_to_share_memory():
    pair = [np.zeros(2), np.zeros(2)]

    def fn(x):
        pair[0][0] = 5
        return x * pair[1][0]

    def between(call):
        first = np.zeros(2)
        pair[:] = first, first[:] if call % 2 else np.zeros(2)

    return fn, between


# Values that are not used


def skipping(value):
    def fn(x):
        total, weight = x.new_zeros(()), x[0] * 0 + 2
        for i in range(N):
            v = value(x[i : i + 2] * x[i], weight)
            if x[i] != 0:
                total = total + v.sum()
        return total

    case = lambda: fn  # noqa: E731
    case.__name__ = f"skipped at line {value.__code__.co_firstlineno}"
    return compiles(case)


skipping(lambda z, w: z[0].sqrt() * w)
skipping(lambda z, w: w / z[0])
skipping(lambda z, w: z[0].log() * w)
skipping(lambda z, w: (z[:1] / z[0]).expand(3) @ w.expand(3, 2))
skipping(lambda z, w: (z[:1].log() * w).expand(3).softmax(0)[0] * w)
skipping(lambda z, w: (z[:1].log() + w).expand(3).logsumexp(0))
skipping(lambda z, w: torch.stack([w, 1 / z[0], w]).prod())
skipping(lambda z, w: torch.stack([w, z[0] / z[0]]).amax())
skipping(lambda z, w: F.conv1d((1 / z[:1]).expand(1, 3), w.expand(1, 1, 2)))


@compiles
def value_that_max_passes_over():
    return each(lambda x, i: max(x[0] * 0 - 5, (x[i] * x[i]).log()))


@compiles
def value_that_some_iterations_only_compare_or_detach():
    def fn(x):
        roots = [(x[i] * x[i]).sqrt() for i in range(N)]
        return roots[0] * 1 + sum(root.detach() * (root > 0.5) for root in roots[1:])

    return fn


@compiles
def recurrence_that_skips_a_step():
    def fn(x):
        level = x[0] * 0 + 1
        for t in range(40):
            candidate = (level / x[t % N]).tanh() + 1
            if x[t % N] != 0:
                level = candidate
        return level

    return fn


@compiles
def write_that_the_loss_does_not_use():
    kept = types.SimpleNamespace()

    def fn(x):
        roots = [(x[i] * x[i]).sqrt() for i in range(N)]
        kept.rest = torch.stack(roots[1:])
        return roots[0]

    return fn


def ids(case):
    return case.__name__.replace(" ", "_")


def assert_faithful(case, wrap, capsys):
    assert_alike(observe(case, wrap, capsys), observe(case, lambda fn: fn, capsys))


def in_a_loop(fn):
    def loop(x):
        total = 0
        for i in range(5):
            total = total + fn(x * (1 + i))
        return total

    return loop


@pytest.mark.slow
@pytest.mark.parametrize("case", COMPILES, ids=ids)
def test_it_compiles_and_does_the_same(case, capsys, unlifted, served):
    assert_faithful(case, strict, capsys)
    assert served


@pytest.mark.parametrize("case", MAY_FALL_BACK + COMPILES, ids=ids)
def test_the_vectoriser_does_the_same_or_leaves_no_trace(case, capsys, vectorised_only, unlifted):
    assert_faithful(case, lg.compile, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("case", MAY_FALL_BACK + COMPILES, ids=ids)
def test_so_does_a_lifted_loop_that_the_recorder_gets_first(case, capsys, recorded_first):
    ours = observe(case, lambda fn: lg.compile(in_a_loop(fn)), capsys)
    assert_alike(ours, observe(case, in_a_loop, capsys))


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_scipy_function_that_draws_is_not_taken_for_a_constant(is_alone, monkeypatch, capsys):
    def case():
        return each(lambda x, i: x[i] * float(scipy.sparse.random(3, 3, 0.9).sum()))

    monkeypatch.setattr(threading, "enumerate", lambda: [None] * (2 - is_alone))
    assert_faithful(case, lg.compile, capsys)
