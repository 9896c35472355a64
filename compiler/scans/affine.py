"""Recurrences `h = gate * h + term`, element by element, as an associative scan.

A product of many gates leaves the range of floats long before `h` does. So a gate is kept as a
mantissa and an integer exponent, and is only ever applied to a value of `h`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from loopgrad.compiler.scans.equations import Atom, aval, keeps_order
from loopgrad.ops.pieces.dtypes import accumulator, widen

_ALWAYS_AFFINE = ("add", "add_any", "sub", "neg", "select_n", "convert_element_type")

# The exponent of a step that does not read `h`. A gate of zero would still let a NaN through.
_CUT = np.int32(-(2**31))

# Exponents of products saturate here, so that two of them add up within 32 bits.
_FARTHEST = 2**29


class Affine(NamedTuple):
    """`gate * h + term` where `reads` holds, and `term` elsewhere. Each is (steps, elements)."""

    gate: Array
    term: Array | None  # None is a zero that an infinite gate leaves zero.
    reads: Array


def is_affine(equations: Sequence[JaxprEqn], carry: Var) -> bool:
    """Whether these equations, which all depend on the carry, make an `Affine` of it."""
    # A 16-bit carry may pass through float32, in which all of it is solved anyway.
    inside, dtypes = {carry}, (aval(carry).dtype, accumulator(aval(carry).dtype))
    for equation in equations:
        name, result = equation.primitive.name, aval(equation.outvars[0])
        operands = [isinstance(x, Var) and x in inside for x in equation.invars]
        if name == "mul":
            fits = sum(operands) == 1
        elif name == "div":
            fits = not operands[1]
        else:
            fits = name in _ALWAYS_AFFINE or keeps_order(equation)
        if not fits or result.size != aval(carry).size or result.dtype not in dtypes:
            return False
        inside.update(equation.outvars)
    return jnp.issubdtype(aval(carry).dtype, jnp.inexact)


def coefficients(
    equations: Sequence[JaxprEqn],
    carry: Var,
    length: int,
    stacked: Callable[[Atom], Array],
) -> Affine:
    """The last equation's result as a function of the carry. `stacked` gives any other operand."""
    shape = length, aval(carry).size
    one = widen(jnp.ones(shape, aval(carry).dtype))
    always = jnp.ones(shape, bool)
    forms = {carry: Affine(one, None, always)}

    def given(x: Atom, like: Var) -> Array:
        rows = stacked(x) if aval(x).ndim else stacked(x).reshape(length, *(1,) * aval(like).ndim)
        return jnp.broadcast_to(rows, (length, *aval(like).shape)).reshape(shape)

    def operand(x: Atom, like: Var) -> Affine:
        if isinstance(x, Var) and x in forms:
            return forms[x]
        return Affine(jnp.zeros_like(one), widen(given(x, like)), ~always)

    for equation in equations:
        name, (y,) = equation.primitive.name, equation.outvars
        if name == "select_n":
            which, *cases = equation.invars
            forms[y] = _select(given(which, y), [operand(x, y) for x in cases])
        elif name in ("mul", "div"):
            is_first = isinstance(equation.invars[0], Var) and equation.invars[0] in forms
            x, factor = equation.invars if is_first else equation.invars[::-1]
            by, apply = widen(given(factor, y)), lax.mul if name == "mul" else lax.div
            forms[y] = _scaled(operand(x, y), apply, by)
        else:
            *others, last = (operand(x, y) for x in equation.invars)
            last = _scaled(last, lax.neg) if name in ("sub", "neg") else last
            forms[y] = _sum(others[0], last) if others else last
    return forms[equations[-1].outvars[0]]


def _scaled(x: Affine, scale: Callable[..., Array], *by: Array) -> Affine:
    # Where `h` is not read, the term is there, so an infinite factor does reach it.
    return Affine(scale(x.gate, *by), None if x.term is None else scale(x.term, *by), x.reads)


def _sum(a: Affine, b: Affine) -> Affine:
    gates = [jnp.where(x.reads, x.gate, 0) for x in (a, b)]
    term = b.term if a.term is None else a.term if b.term is None else a.term + b.term
    return Affine(gates[0] + gates[1], term, a.reads | b.reads)


def _select(which: Array, cases: Sequence[Affine]) -> Affine:
    gates, terms, reads = zip(*cases, strict=True)
    filled = [jnp.zeros_like(gates[0]) if term is None else term for term in terms]
    return Affine(*(lax.select_n(which, *parts) for parts in (gates, filled, reads)))


class _Span(NamedTuple):
    """What some steps in a row make of `h`: `mantissa * 2 ** exponent * h + term`."""

    mantissa: Array
    exponent: Array
    term: Array


def solve(steps: Affine, first: Array, reverse: bool) -> Array:
    """The carry after each step, from its `first` value."""
    gate, reads = steps.gate, steps.reads
    term = jnp.zeros_like(gate) if steps.term is None else steps.term
    time = lax.broadcasted_iota(np.int32, gate.shape, 0)
    is_first = time == (len(gate) - 1 if reverse else 0)
    term = jnp.where(is_first & reads, gate * widen(first).reshape(1, -1) + term, term)
    mantissa, exponent = _normalised(gate)
    spans = _Span(mantissa, jnp.where(reads, exponent, _CUT), term)
    after = lax.associative_scan(_joined, spans, reverse).term
    return after.astype(first.dtype).reshape(len(gate), *first.shape)


def _joined(early: _Span, late: _Span) -> _Span:
    is_cut = late.exponent == _CUT
    carried = _shifted(late.mantissa * early.term, late.exponent)
    mantissa, shift = _normalised(early.mantissa * late.mantissa)
    exponent = jnp.clip(early.exponent + late.exponent + shift, -_FARTHEST, _FARTHEST)
    return _Span(
        mantissa,
        jnp.where(is_cut | (early.exponent == _CUT), _CUT, exponent),
        jnp.where(is_cut, late.term, carried + late.term),
    )


def _normalised(x: Array) -> tuple[Array, Array]:
    """As `frexp`, in a few instructions and for complex numbers too."""
    about = jnp.finfo(x.dtype)
    size = jnp.maximum(abs(x.real), abs(x.imag)) if jnp.iscomplexobj(x) else abs(x)
    field = (size.view(f"int{about.bits}") >> about.nmant).astype(np.int32)
    exponent = jnp.clip(field + about.minexp, about.minexp, -about.minexp)
    return _times_power(x, -exponent), exponent


def _shifted(x: Array, exponent: Array) -> Array:
    """As `ldexp`. Three factors span the way from the greatest float to below the least."""
    most = -jnp.finfo(x.dtype).minexp
    for _ in range(3):
        part = jnp.clip(exponent, -most, most)
        x, exponent = _times_power(x, part), exponent - part
    return x


def _times_power(x: Array, exponent: Array) -> Array:
    about = jnp.finfo(x.dtype)
    field = (exponent + (1 - about.minexp)).astype(f"int{about.bits}")
    power = (field << about.nmant).view(about.dtype)
    return lax.complex(x.real * power, x.imag * power) if jnp.iscomplexobj(x) else x * power
