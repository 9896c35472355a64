"""Every kind of Python object that can hold a number which a compiled function reads."""

import collections
import dataclasses
import enum
import fractions
import functools
import operator
import threading
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch

import loopgrad as lg
from checks import assert_like_loop, randn, strict

pytestmark = pytest.mark.usefixtures("way")
RECORDED = pytest.mark.parametrize("way", ["recorder"], indirect=True)

GAIN = 1


def derived(base):
    return type("Derived", (base,), {"__module__": __name__})


def member(base):
    kind = base("Kind", {"FIRST": 1, "SECOND": 2, "THIRD": 4}, module=__name__)
    return lambda n: list(kind)[n]


def holding(make):
    def made(n):
        holder = make()
        holder.gain = n
        return holder

    return made


def helper():
    def function():
        pass

    return function


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: int = 0


class OneSlot:
    __slots__ = "gain"


class PrivateSlot:
    __slots__ = ("__gain",)

    def __init__(self, gain):
        self.__gain = gain

    def read(self):
        return self.__gain


class Lazy:
    def __init__(self, gain):
        self.hidden = gain

    def __getattr__(self, name):
        return object.__getattribute__(self, "hidden" if name == "anything" else name)


class Options:
    __match_args__ = ("gain",)

    def __init__(self, gain):
        self.gain = gain


class Branching(dict):
    def __getattr__(self, name):
        return self.get(name, Branching())


class Cached(Options):
    @functools.cached_property
    def twice(self):
        return 2 * self.gain


class Slope(torch.nn.LeakyReLU):
    def forward(self, x):
        return super().forward(-x.abs())


class Chain(torch.nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.only = torch.nn.LeakyReLU(slope)

    def forward(self, x):
        for _, part in self.named_children():
            x = part(-x.abs())
        return x


class Reversed(torch.nn.Sequential):
    def forward(self, x):
        for part in list(self)[::-1]:
            x = part(-x.abs())
        return x


def matched(holder):
    match holder:
        case Options(value):
            return value


GET_GAIN = operator.attrgetter("gain")
Int, Float, Str, Fraction = map(derived, (int, float, str, fractions.Fraction))
UserDict, UserList = map(derived, (collections.UserDict, collections.UserList))
CONTAINERS = {kind.__name__: derived(kind) for kind in (dict, list, tuple, set, collections.deque)}
Array = derived(np.ndarray)

HOLDERS = {
    "enum": (member(enum.Enum), lambda x, h: x * h.value),
    "enum's name": (member(enum.Enum), lambda x, h: x * len(h.name)),
    "int enum": (member(enum.IntEnum), lambda x, h: x * int(h)),
    "flag": (member(enum.Flag), lambda x, h: x * h.value),
    "int subclass": (Int, lambda x, h: x * int(h)),
    "float subclass": (Float, lambda x, h: x * float(h)),
    "str subclass": (lambda n: Str("a" * n), lambda x, h: x * len(h)),
    "fraction subclass": (Fraction, lambda x, h: x * float(h)),
    "named tuple": (collections.namedtuple("Named", "gain"), lambda x, h: x * h.gain),
    "read-only dict": (lambda n: types.MappingProxyType({"gain": n}), lambda x, h: x * h["gain"]),
    "dict that makes up attributes": (lambda n: Branching(gain=n), lambda x, h: x * h.gain),
    "UserDict": (lambda n: UserDict(gain=n), lambda x, h: x * h["gain"]),
    "UserList": (lambda n: UserList([n]), lambda x, h: x * h[0]),
    "attrgetter": (Options, lambda x, h: x * GET_GAIN(h)),
    "match": (Options, lambda x, h: x * matched(h)),
    "cached property": (Cached, lambda x, h: x * h.twice),
    "private slot": (PrivateSlot, lambda x, h: x * h.read()),
    "fallback": (Lazy, lambda x, h: x * h.anything),
    "subclass of a layer": (Slope, lambda x, h: h(x)),
    "named children": (Chain, lambda x, h: h(x)),
    "subclass of Sequential": (lambda n: Reversed(torch.nn.LeakyReLU(n)), lambda x, h: h(x)),
    "module list": (
        lambda n: torch.nn.ModuleList([torch.nn.Identity() for _ in range(n)]),
        lambda x, h: x * len(h),
    ),
    "deque's limit": (lambda n: collections.deque(maxlen=n), lambda x, h: x * h.maxlen),
    "mask": (lambda n: np.ma.masked_less([0, 1, 2], n), lambda x, h: x * int(h.count())),
    **{
        f"attribute of {name}": (holding(make), lambda x, h: x * h.gain)
        for name, make in {
            **CONTAINERS,
            "slots": Slotted,
            "one slot": OneSlot,
            "array": lambda: np.zeros(1).view(Array),
            "function": helper,
            "tensor": lambda: torch.zeros(()),
            "compiled function": lambda: strict(helper()),
            "partial": lambda: functools.partial(abs),
            "thread local": threading.local,
            "namespace": types.SimpleNamespace,
            "ordered dict": collections.OrderedDict,
        }.items()
    },
}


UNREAD = {  # The vectoriser refuses these.
    *("int enum", "UserDict", "UserList", "attrgetter", "cached property", "fallback", "mask"),
    *("dict that makes up attributes", "deque's limit"),
    *(f"{name} subclass" for name in ("int", "float", "str", "fraction")),
    *(f"attribute of {name}" for name in ("tuple", "function", "tensor", "compiled function")),
    *(f"attribute of {name}" for name in ("partial", "thread local", "ordered dict")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HOLDERS)
def test_another_value_gives_another_result(name, way):
    make, fn = HOLDERS[name]
    op, x = strict(fn), randn(3)
    if way == "vectoriser" and name in UNREAD:
        with pytest.raises(lg.CompileError):
            op(x, make(1))
        return
    for n in (0, 1, 2, 0):
        assert_like_loop(fn, x, make(n), op=op)


class Pair(NamedTuple):
    first: int

    def gain(self):
        return GAIN


class Gains(dict):
    def gain(self):
        return GAIN


@pytest.mark.parametrize("holder", [Pair(1), Gains()])
def test_a_containers_methods_are_followed(holder, monkeypatch):
    op, x = strict(lambda x: x * holder.gain()), randn(3)
    for gain in (1, 2):
        monkeypatch.setitem(globals(), "GAIN", gain)
        torch.testing.assert_close(op(x), x * gain)


class Dispatcher:
    offset = 0

    def by_gain(self, x):
        return x * GAIN

    def __call__(self, x, suffix):
        return getattr(self, f"by_{suffix}")(x) + getattr(self, "off" + "set".lower())


@RECORDED
def test_an_attribute_that_a_format_string_names():
    options, x = Options(2), randn(3)
    op = strict(lambda x: x * int("{0.gain}".format(options)))  # noqa: UP030, UP032
    for options.gain in (2, 3):
        torch.testing.assert_close(op(x), options.gain * x)


def test_a_member_that_is_picked_by_a_computed_name(monkeypatch):
    holder, x = Dispatcher(), randn(3)
    op = strict(lambda x: holder(x, "gain"))
    for gain, offset in ((1, 0), (2, 0), (2, 5)):
        monkeypatch.setitem(globals(), "GAIN", gain)
        monkeypatch.setattr(Dispatcher, "offset", offset)
        torch.testing.assert_close(op(x), x * gain + offset)


@pytest.mark.parametrize("make", [helper, lambda: strict(helper()), CONTAINERS["list"]])
@RECORDED
def test_a_change_to_such_an_attribute_is_repeated(make):
    @strict
    def count(x, holder):
        holder.gain += 1
        return x * holder.gain

    x = randn(3)
    for _ in range(2):
        holder = holding(make)(4)
        torch.testing.assert_close(count(x, holder), 5 * x)
        assert holder.gain == 5
