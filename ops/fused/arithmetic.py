"""JAX's elementwise primitives as scalar expressions, and how each dtype is held.

A 16-bit float is held as a float32, and is rounded again after each primitive.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from loopgrad.ops.fused import elementary
from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused.expressions import Expr, apply, bitcast, compare, convert, is_nan, select
from loopgrad.ops.fused.nests import Declined

_SINGLE, _HALF, _BRAIN = map(np.dtype, (np.float32, np.float16, jnp.bfloat16))
_U16, _U32 = np.dtype(np.uint16), np.dtype(np.uint32)


def held_as(dtype: Any) -> np.dtype:
    """The dtype in which values of this one are computed."""
    if dtype in (_HALF, _BRAIN):
        return _SINGLE
    if not isinstance(dtype, np.dtype) or dtype.char not in "?bBhHiIlLqQfd":
        raise Declined(f"it computes in {dtype}")
    return dtype


def stored_as(dtype: Any) -> np.dtype:
    """The dtype of an argument's buffer, which for bfloat16 is that of its bits."""
    return _U16 if dtype == _BRAIN else _HALF if dtype == _HALF else held_as(dtype)


def unpacked(x: Expr, dtype: np.dtype) -> Expr:
    """From `stored_as(dtype)` to `held_as(dtype)`."""
    if dtype == _BRAIN:
        return bitcast(apply("shl", convert(x, _U32), 16), _SINGLE)
    return convert(x, held_as(dtype))


def packed(x: Expr, dtype: np.dtype) -> Expr:
    """The other way, for a value that has been rounded."""
    if dtype == _BRAIN:
        return convert(apply("lshr", bitcast(x, _U32), 16), _U16)
    return convert(x, stored_as(dtype))


def rounded(x: Expr, dtype: np.dtype) -> Expr:
    """To the nearest value of a 16-bit float, with ties to even."""
    if dtype != _BRAIN:
        return convert(convert(x, _HALF), _SINGLE) if dtype == _HALF else x
    bits = bitcast(x, _U32)
    bits = (bits + (apply("lshr", bits, 16) & 1) + 0x7FFF) & 0xFFFF0000
    return select(is_nan(x), np.nan, bitcast(bits, _SINGLE))


def _is_float(x: Expr) -> bool:
    return x.dtype.kind == "f"


def _extreme(relation: str, a: Expr, b: Expr) -> Expr:
    best = select(compare(relation, a, b), a, b)
    return select(is_nan(a), a, best) if _is_float(a) else best


maximum, minimum = functools.partial(_extreme, ">"), functools.partial(_extreme, "<")


def _add(a: Expr, b: Expr) -> Expr:
    return a | b if a.dtype == e.BOOL else a + b


def _divide(op: str, a: Expr, b: Expr) -> Expr:
    """The processor would trap on a whole number over zero, and on the least one over -1."""
    if _is_float(a):
        return a / b if op == "div" else _library("fmod", a, b)
    by_zero = is_special = compare("==", b, 0)
    special = a.like(-1) if op == "div" else a
    if a.dtype.kind == "i":
        is_special |= compare("==", b, -1)
        special = select(by_zero, special, -a if op == "div" else 0)
    return select(is_special, special, apply(op, a, select(is_special, 1, b)))


def _shift(op: str, a: Expr, b: Expr) -> Expr:
    last = 8 * a.dtype.itemsize - 1
    is_far = (b > last) | (b < 0)
    y = apply(op, a, select(is_far, last, b))
    return y if op == "ashr" else select(is_far, 0, y)


def _library(name: str, *args: Expr) -> Expr:
    """A function of C's mathematics library, which takes one element at a time."""
    if not all(map(_is_float, args)) or len({x.dtype for x in args}) > 1:
        raise Declined(f"it takes `{name}` of {args[-1].dtype}")
    return e.make("call", args[0].dtype, args, name + "f" * (args[0].dtype == _SINGLE))


def _integer_pow(x: Expr, y: int) -> Expr:
    if y < 0:
        return _divide("div", x.like(1), _integer_pow(x, -y))
    if y < 2:
        return x if y else x.like(1)
    return _integer_pow(x * x, y // 2) * x if y % 2 else _integer_pow(x * x, y // 2)


def _select_n(which: Expr, *cases: Expr) -> Expr:
    chosen = cases[0]
    for i, case in enumerate(cases[1:]):
        chosen = select(which if which.dtype == e.BOOL else which > i, case, chosen)
    return chosen


_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
_DIRECT = ("sub", "neg", "and", "or", "xor", "sqrt", "floor", "ceil", *elementary.FUNCTIONS)
IN_LIBRARY = frozenset((
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh",
    "erf", "erfc", "cbrt", "pow", "exp2",
))  # fmt: skip

# Rules that take no parameter.
RULES: dict[str, Callable[..., Expr]] = {
    **{name: functools.partial(apply, name) for name in _DIRECT},
    **{name: functools.partial(compare, sign) for name, sign in _RELATIONS.items()},
    **{name: functools.partial(_shift, op) for name, op in _SHIFTS.items()},
    **{name: functools.partial(_divide, name) for name in ("div", "rem")},
    **{name: functools.partial(_library, name) for name in IN_LIBRARY},
    "add": _add,
    "add_any": _add,
    "mul": lambda a, b: a & b if a.dtype == e.BOOL else a * b,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "not": lambda x: apply("xor", x, -1),
    "abs": lambda x: apply("fabs", x) if _is_float(x) else select(x < 0, -x, x),
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (x.like(1) - x) * (x + 1),
    "rsqrt": lambda x: x.like(1) / apply("sqrt", x),
    "logistic": lambda x: x.like(1) / (apply("exp", -x) + 1),
    "is_finite": lambda x: apply("fabs", x) < np.inf,
    "select_n": _select_n,
}
_WITH_PARAMETERS = "integer_pow", "round", "convert_element_type", "bitcast_convert_type"
_ROUNDS_NOTHING = frozenset(("select_n", "max", "min", "clamp", "abs", "neg", "sign"))
ELEMENTWISE = frozenset((*RULES, *_WITH_PARAMETERS))


def elementwise(
    name: str, params: Mapping[str, Any], args: list[Expr], source: np.dtype, target: np.dtype
) -> Expr:
    """One element of a primitive's result, from the first operand's dtype to the `target`."""
    if name == "bitcast_convert_type":
        if source.itemsize != target.itemsize:
            raise Declined("it reads bits as a dtype of another size")
        return unpacked(bitcast(packed(args[0], source), stored_as(target)), target)
    if name == "convert_element_type":
        y = convert(args[0], held_as(target))
    elif name == "integer_pow":
        y = _integer_pow(args[0], params["y"])
    elif name == "round":
        y = apply("roundeven" if params["rounding_method"] else "round", args[0])
    else:
        y = RULES[name](*args)
    if y.dtype != held_as(target):
        raise Declined(f"its `{name}` gives another dtype than it takes")
    return y if name in _ROUNDS_NOTHING else rounded(y, target)


def identity(reduction: str, dtype: np.dtype) -> Expr:
    """What a reduction starts from."""
    if reduction not in ("max", "min"):
        return e.constant({"mul": 1, "and": -1}.get(reduction, 0), dtype)
    if dtype.kind in "iu":
        ends: Any = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        ends = (False, True) if dtype == e.BOOL else (-np.inf, np.inf)
    return e.constant(ends[reduction == "min"], dtype)


def joined(reduction: str | None, total: Expr, x: Expr) -> Expr:
    """One step of a reduction."""
    return RULES["add" if reduction == "dot" else str(reduction)](total, x)


def fused(a: Expr, b: Expr, total: Expr) -> Expr:
    """One step of a matrix product. Nothing else that the user wrote becomes a multiply-add."""
    return apply("fma", a, b, total)
