"""Whole quotients and remainders. Integer division by zero gives 0, and never traps."""

import math

import numpy as np

from tilewise.ir.dtypes import FLOAT64
from tilewise.ir.primitives import Primitive
from tilewise.ops import promotion
from tilewise.ops.definitions import where
from tilewise.ops.numerics.floats import (
    at_least,
    copysign,
    fraction_bits,
    with_sign_of,
)
from tilewise.ops.numerics.value import Value, fma, rare, select
from tilewise.ops.registry import Definition, Goal, composition, register
from tilewise.ops.traced import Traced, apply


def _truncated_quotient(a: Value, b: Value) -> Value:
    if a.dtype.kind == "u":
        return select(b == 0, 0, a / select(b == 0, 1, b))
    # The most negative integer over -1 traps in hardware. For both, a * b is the answer.
    unsafe = (b == 0) | (b == -1)
    return select(unsafe, a * b, a / select(unsafe, 1, b))


def _reduce(a: Value, b: Value) -> Value:
    """a mod b, exactly, for positive operands whose whole quotient is a float."""
    rest = fma(-(a / b).unary(Primitive.TRUNC), b, a)
    return select(rest < 0, rest + b, rest)


def _reduce_any(a: Value, b: Value) -> Value:
    """Long division: each step takes off a multiple of b * 2**k, nearly a whole float of bits."""
    format_ = np.finfo(a.dtype)
    digits = fraction_bits(a.dtype)
    fraction_mask = (1 << digits) - 1
    smallest_normal = float(format_.smallest_normal)
    b_fraction = select(b < smallest_normal, b * 2.0**digits, b).bits & fraction_mask
    rest = a
    for _ in range(math.ceil((format_.maxexp - format_.minexp + digits) / (digits - 3))):
        exponent = at_least(rest, smallest_normal).bits & ~fraction_mask
        multiple = (exponent | b_fraction).view(a.dtype) * 2.0 ** (2 - digits)
        rest = _reduce(rest, select(multiple > b, multiple, b))
    defined = (a < math.inf) & (b > 0)
    return select(defined, select(a < b, a, _reduce(rest, b)), math.nan)


def _fmod(_: Goal, a: Value, b: Value) -> Value:
    if not a.is_float:
        return select(b == 0, 0, a - _truncated_quotient(a, b) * b)
    size, divisor = abs(a), abs(b)
    ordinary = (size / divisor < 2.0 ** fraction_bits(a.dtype)) & (divisor < math.inf)
    return with_sign_of(rare(ordinary, _reduce(size, divisor), _reduce_any, size, divisor), a)


def _has_wrong_sign(rest: Value, b: Value) -> Value:
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def _remainder(goal: Goal, a: Value, b: Value) -> Value:
    rest = _fmod(goal, a, b)
    rest = select(_has_wrong_sign(rest, b), rest + b, rest)
    return copysign(rest, b) if a.is_float else rest


def _floor_divide(goal: Goal, a: Value, b: Value) -> Value:
    if not a.is_float:
        return _truncated_quotient(a, b) - _has_wrong_sign(_fmod(goal, a, b), b).to(a.dtype)
    # In float64, so that a floor too long for float32 is rounded once.
    dividend, divisor = a.to(FLOAT64), b.to(FLOAT64)
    quotient = dividend / divisor
    whole = quotient.unary(Primitive.FLOOR)
    # The division may have rounded up to a whole number, which the sign of the rest shows.
    rest = select(whole == 0, dividend, fma(-whole, divisor, dividend))
    is_too_large = ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))
    floor = select(is_too_large, whole - 1, whole).to(a.dtype)
    # As in NumPy, an infinite dividend gives NaN, unless the divisor is zero.
    return select((abs(a) == math.inf) & (b != 0), math.nan, floor)


def _less_multiples(whole: str) -> Definition:
    def formula(a: Traced, b: Traced) -> Traced:
        return a - apply(whole, a / b) * b

    return Definition(formula, "subtract the whole multiples", tiles=True, without_bits=True)


def _composed_floor_divide(a: Traced, b: Traced) -> Traced:
    quotient = apply("round", (a - a % b) / b)
    return where((b == 0) | (abs(b) == math.inf), apply("floor", a / b), quotient)


register(
    "fmod",
    "The remainder of x1 / x2, with the sign of x1.",
    rule=promotion.arithmetic,
    expand=_fmod,
    reference=np.fmod,
    derivative=lambda g, y, a, b: (g, -g * apply("round", (a - y) / b)),
    definitions=(_less_multiples("trunc"),),
)
register(
    "remainder",
    "The remainder of x1 / x2, with the sign of x2.",
    rule=promotion.arithmetic,
    expand=_remainder,
    reference=np.remainder,
    derivative=lambda g, y, a, b: (g, -g * (a // b)),
    definitions=(_less_multiples("floor"),),
)
register(
    "floor_divide",
    "x1 / x2, rounded down.",
    rule=promotion.arithmetic,
    expand=_floor_divide,
    reference=np.floor_divide,
    definitions=(composition(_composed_floor_divide),),
)
