"""Ops built from others in float32, for chips that lack them.

These are the ops whose own expansion needs float64 or a true fma. Each formula avoids
cancellation and early overflow and keeps the special values, but is not held to a bound in ULP.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.ir.node import CONSTANT, Node, constant_value
from tilewise.ops.traced import Traced, apply, as_traced, clip

# (a scalar, a tile): a tile of that shape, filled with the scalar.
FILL_LIKE = "fill_like"

_ONE = np.float32(1)
# So few bits that its product with any exponent is a float32.
_LN2_HEAD = math.floor(math.log(2) * 2**15) / 2**15
_LARGEST_UNROLLED_POWER = 8
# Below this, sigmoid and erfc are zero in float32. Clamping keeps -inf * 0 out.
_UNDERFLOWED = -200.0

COMPOSITIONS: dict[str, Callable[..., Traced]] = {}
# Their expansions are exact, and are preferred wherever a float's bits can be read.
WITHOUT_BITS_ONLY = ("copysign", "fmod", "remainder")


def _composition(function: Callable[..., Traced]) -> Callable[..., Traced]:
    COMPOSITIONS[function.__name__.removeprefix("_")] = function
    return function


def _where(condition: Traced, chosen: Any, otherwise: Any) -> Traced:
    return apply("where", condition, chosen, otherwise)


def _is_negative(x: Traced) -> Traced:
    """The sign bit of anything but NaN, without integer ops: 1 / -0 is -inf."""
    return (x < 0) | (apply("reciprocal", x) < 0)


@_composition
def _rsqrt(x: Traced) -> Traced:
    root = apply("sqrt", x)
    return Traced(Node(FILL_LIKE, root.dtype, (as_traced(_ONE).node, root.node))) / root


@_composition
def _expm1(x: Traced) -> Traced:
    """The rounding error of u = exp(x) cancels in (u - 1) / log(u)."""
    u = apply("exp", x)
    near_zero = _where(u == 1, x, (u - 1) * (x / apply("log", u)))
    return _where(abs(x) < 1, near_zero, u - 1)


@_composition
def _log1p(x: Traced) -> Traced:
    """The rounding error of u = 1 + x cancels in log(u) / (u - 1)."""
    u = x + 1
    correction = _where(x < 1, x / (u - 1), 1)
    return _where(u == 1, x, apply("log", u) * correction)


@_composition
def _exp2(x: Traced) -> Traced:
    """exp(x ln 2) in two factors. The first has the large part of the exponent, and no rounding."""
    x = clip(x, -160, 160)
    whole = apply("trunc", x)
    rest = (x - whole) * math.log(2) + whole * (math.log(2) - _LN2_HEAD)
    return apply("exp", whole * _LN2_HEAD) * apply("exp", rest)


@_composition
def _log2(x: Traced) -> Traced:
    return apply("log", x) / math.log(2)


@_composition
def _log10(x: Traced) -> Traced:
    return apply("log", x) / math.log(10)


@_composition
def _tan(x: Traced) -> Traced:
    return apply("sin", x) / apply("cos", x)


@_composition
def _tanh(x: Traced) -> Traced:
    """(e**2x - 1) / (e**2x + 1), which is 1 in float32 from x = 10 on."""
    rise = _expm1(apply("minimum", x, 10) * 2)
    return rise / (rise + 2)


@_composition
def _sigmoid(x: Traced) -> Traced:
    small = apply("exp", -abs(x))
    return _where(x < 0, small, 1) / (small + 1)


@_composition
def _silu(x: Traced) -> Traced:
    return apply("maximum", x, _UNDERFLOWED) * _sigmoid(x)


@_composition
def _gelu(x: Traced) -> Traced:
    return apply("maximum", x, _UNDERFLOWED) * (apply("erfc", x * -math.sqrt(0.5)) * 0.5)


@_composition
def _gelu_tanh(x: Traced) -> Traced:
    """(1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel."""
    twice_z = x * math.sqrt(8 / math.pi) * (x * x * 0.044715 + 1)
    return apply("maximum", x, _UNDERFLOWED) * _sigmoid(twice_z)


@_composition
def _softplus(x: Traced) -> Traced:
    return apply("relu", x) + _log1p(apply("exp", -abs(x)))


@_composition
def _logaddexp(a: Traced, b: Traced) -> Traced:
    distance = _where(a == b, 0, abs(a - b))  # Equal infinities are no distance apart.
    return apply("maximum", a, b) + _log1p(apply("exp", -distance))


@_composition
def _hypot(a: Traced, b: Traced) -> Traced:
    larger, smaller = apply("maximum", abs(a), abs(b)), apply("minimum", abs(a), abs(b))
    ratio = _where(larger == 0, 0, smaller / larger)
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)
    return _where(is_infinite, math.inf, larger * apply("sqrt", ratio * ratio + 1))


@_composition
def _atan2(y: Traced, x: Traced) -> Traced:
    slope = _where(abs(y) == abs(x), _ONE, abs(y) / abs(x))  # Two infinities: the diagonal.
    acute = apply("atan", _where((y == 0) & (x == 0), 0, slope))
    angle = _where(_is_negative(x), math.pi - acute, acute)
    return _where(_is_negative(y), -angle, angle)


@_composition
def _pow(x: Traced, y: Traced) -> Traced:
    """exp(y log|x|), whose error grows with the result's exponent, and then the special cases."""
    if y.node.op == CONSTANT:
        exponent = float(constant_value(y.node))
        if exponent == 0.5:
            return _where(x == -math.inf, math.inf, apply("sqrt", x) + 0)
        if exponent.is_integer() and 0 < abs(exponent) <= _LARGEST_UNROLLED_POWER:
            base = x if exponent > 0 else apply("reciprocal", x)
            return _whole_power(base, int(abs(exponent)))
    size = apply("exp", _where((abs(x) == 1) | (y == 0), 0, y * apply("log", abs(x))))
    is_whole = apply("floor", y) == y
    is_odd = is_whole & (apply("floor", y * 0.5) * 2 != y)
    signed = _where(is_odd & _is_negative(x), -size, size)
    result = _where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)
    return result if y.node.op == CONSTANT else _where(y == 2, x * x, result)


def _whole_power(x: Traced, exponent: int) -> Traced:
    if exponent == 1:
        return x
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@_composition
def _fma(a: Traced, b: Traced, c: Traced) -> Traced:
    return a * b + c


@_composition
def _floor_divide(a: Traced, b: Traced) -> Traced:
    quotient = apply("round", (a - a % b) / b)
    return _where((b == 0) | (abs(b) == math.inf), apply("floor", a / b), quotient)


@_composition
def _copysign(a: Traced, b: Traced) -> Traced:
    return _where(_is_negative(b), -abs(a), abs(a))


@_composition
def _fmod(a: Traced, b: Traced) -> Traced:
    return a - apply("trunc", a / b) * b


@_composition
def _remainder(a: Traced, b: Traced) -> Traced:
    return a - apply("floor", a / b) * b
