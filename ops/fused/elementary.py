"""`exp`, `log` and their relatives, from arithmetic that every target can do on whole vectors.

Each reduces its argument to a short interval and sums a Taylor series there. Results are within
a few units in the last place, and subnormal numbers are kept.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from loopgrad.ops.fused.expressions import Expr, apply, bitcast, compare, convert, is_nan, select

# The logarithm of 2 in two parts. The first is so short that its product with an exponent is exact.
_LN2 = {
    4: (0.693145751953125, 1.4286068203094173e-06),
    8: (0.6931471803691238, 1.9082149292705877e-10),
}
# The greatest number whose `exp` is finite
_LARGEST_EXP = {4: 88.72283172607422, 8: 709.782712893384}
# By the size of a float, how many terms each series needs.
_EXP_TERMS, _LOG_TERMS = {4: 7, 8: 13}, {4: 4, 8: 10}


def _series(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = apply("fma", total, x, coefficient)
    return total


def _bits(x: Expr) -> Expr:
    return bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))


def _power_of_two(exponent: Expr, dtype: np.dtype) -> Expr:
    about = np.finfo(dtype)
    return bitcast(apply("shl", exponent + (1 - about.minexp), about.nmant), dtype)


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """A whole `n` and a small `q` for which `exp(x)` is `2 ** n * (1 + q)`."""
    size, shift = x.dtype.itemsize, x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    rounded = apply("fma", x, 1 / math.log(2), shift)
    n, (high, low) = rounded - shift, _LN2[size]
    r = apply("fma", n, -low, apply("fma", n, -high, x))
    tail = _series(r, [1 / math.factorial(k) for k in range(2, _EXP_TERMS[size] + 1)])
    return _bits(rounded) - _bits(shift), apply("fma", r * r, tail, r)


def exp(x: Expr) -> Expr:
    """It scales by adding to the exponent, since a product that is subnormal is slow."""
    about = np.finfo(x.dtype)
    digits = about.nmant - about.minexp  # of the least subnormal number, after the point
    lowest, whole = -(digits + 2) * math.log(2), x.like(2.0**about.nmant)
    n, q = _reduced(select(x > lowest, x, lowest))
    bits = _bits(q + 1) + apply("shl", n, about.nmant)
    subnormal = _bits(bitcast(bits + (digits << about.nmant), x.dtype) + whole) - _bits(whole)
    y = bitcast(select(bits < 1 << about.nmant, subnormal, bits), x.dtype)
    return select(compare("<=", x, _LARGEST_EXP[x.dtype.itemsize]), y, x + math.inf)


def expm1(x: Expr) -> Expr:
    top = (np.finfo(x.dtype).maxexp + 0.4) * math.log(2)
    n, q = _reduced(select(x < -40, -40, select(x > top, top, x)))
    half = _power_of_two(n - 1, x.dtype)
    is_tiny = apply("fabs", x) < np.finfo(x.dtype).eps / 4
    return select(is_tiny, x, apply("fma", half, q, half - 0.5) * 2)


def tanh(x: Expr) -> Expr:
    size = apply("fabs", x)
    n, q = _reduced(select(size > 20, 20, size) * 2)
    scale = _power_of_two(n, x.dtype)
    grown, is_large = apply("fma", scale, q, scale - 1), size > 0.55
    ratio = select(is_large, 2, grown) / (grown + 2)
    return apply("copysign", select(is_large, x.like(1) - ratio, ratio), x)


def log(x: Expr) -> Expr:
    about, size = np.finfo(x.dtype), x.dtype.itemsize
    is_subnormal, root = x < about.tiny, _bits(x.like(math.sqrt(0.5)))
    bits = _bits(select(is_subnormal, x * 2.0**about.nmant, x)) - root
    exponent = convert(convert(apply("ashr", bits, about.nmant), np.dtype("i4")), x.dtype)
    exponent = select(is_subnormal, exponent - about.nmant, exponent)
    f = bitcast((bits & (1 << about.nmant) - 1) + root, x.dtype) - 1
    s = f / (f + 2)  # log(1 + f) is 2 atanh(s), and 2 s is f - s f.
    tail = s * s * _series(s * s, [2 / (2 * k + 3) for k in range(_LOG_TERMS[size])])
    high, low = _LN2[size]
    y = apply("fma", exponent, high, f + apply("fma", s, tail - f, exponent * low))
    special = select(compare("==", x, 0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), y, special)


def log1p(x: Expr) -> Expr:
    u = x + 1
    lost = (u - 1 - x) / u  # by rounding the sum
    return select(compare("==", u, 1), x, log(u) - select(is_nan(lost), 0, lost))


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    fn.__name__: fn for fn in (exp, expm1, tanh, log, log1p)
}
