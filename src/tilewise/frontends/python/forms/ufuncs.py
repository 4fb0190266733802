"""NumPy's ufuncs that are no op of the catalog. Operands arrive in the dtypes of NumPy's loop."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewise.frontends.python.forms.registry import composition, loop_operands, to
from tilewise.ir.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT32,
    INT64,
    UINT8,
    DType,
    carrier,
    signed_like,
    unsigned_like,
)
from tilewise.ops.conversions import cast, reinterpret
from tilewise.ops.definitions import where
from tilewise.ops.numerics.floats import fraction_bits
from tilewise.ops.traced import NUMPY_FORMS, Traced, apply

_LARGEST_EXPONENT, _LEAST_EXPONENT, _DIGITS = 1023, -1022, 53
# 2**400 takes any float32 but zero past either end of its range, and stays inside float64's.
_FLOAT32_SPAN = 400


def _in_degrees(ufunc: np.ufunc, x: Traced) -> Any:
    """NumPy's factor, which it works out in the operand's type."""
    return x * float(ufunc(carrier(x.dtype).type(1)))


def _ignoring_nan(extreme: str, a: Traced, b: Traced) -> Traced:
    result = apply(extreme, a, b)
    return where(a != a, b, where(b != b, a, result)) if a.dtype in FLOATS else result


def _heaviside(x: Traced, at_zero: Traced) -> Traced:
    return where(x == 0, at_zero, where(x < 0, 0, apply("sign", x)))


def _logaddexp2(a: Traced, b: Traced) -> Any:
    # Equal infinities have no difference.
    gap = where(a == b, 0, -abs(a - b))
    return apply("maximum", a, b) + apply("log1p", apply("exp2", gap)) * math.log2(math.e)


def _power_of_two(exponent: Traced) -> Traced:
    return reinterpret((exponent + _LARGEST_EXPONENT) << (_DIGITS - 1), FLOAT64)


def _limited(n: Traced, low: int, high: int) -> Traced:
    return apply("minimum", apply("maximum", n, low), high)


def _ldexp(x: Traced, exponent: Traced) -> Any:
    n = to(exponent, INT64)
    if x.dtype != FLOAT64:
        return cast(
            to(x, FLOAT64) * _power_of_two(_limited(n, -_FLOAT32_SPAN, _FLOAT32_SPAN)), x.dtype
        )
    # A step down leaves 53 more to go, so that only the last product can round a subnormal.
    down = _LEAST_EXPONENT + _DIGITS
    for _ in range(2):
        step = where(n < _LEAST_EXPONENT, down, where(n > _LARGEST_EXPONENT, _LARGEST_EXPONENT, 0))
        x, n = x * _power_of_two(step), n - step
    return x * _power_of_two(_limited(n, _LEAST_EXPONENT, _LARGEST_EXPONENT))


def _frexp_exponent(x: Traced) -> Traced:
    size = abs(to(cast(x, x.dtype), carrier(x.dtype)))
    limits, digits = np.finfo(size.dtype), fraction_bits(size.dtype)
    is_subnormal = size < float(limits.smallest_normal)
    bits = reinterpret(where(is_subnormal, size * 2.0**digits, size), signed_like(size.dtype))
    exponent = cast(bits >> digits, INT32) + limits.minexp
    exponent = where(is_subnormal, exponent - digits, exponent)
    return where((size > 0) & (size < math.inf), exponent, 0)


def _frexp_fraction(x: Traced) -> Any:
    return _ldexp(cast(x, x.dtype), -_frexp_exponent(x))


def _modf_fraction(x: Traced) -> Traced:
    rest = where(apply("isinf", x), 0, x - apply("trunc", x))
    return where(rest == 0, apply("copysign", rest, x), rest)


def _neighbour(x: Traced, outward: Any) -> Traced:
    """The next float away from zero, or toward it."""
    bits = reinterpret(x, signed_like(x.dtype))
    return reinterpret(where(outward, bits + 1, bits - 1), x.dtype)


def _nextafter(x: Traced, goal: Traced) -> Traced:
    x, goal = cast(x, x.dtype), cast(goal, x.dtype)
    start = where(x == 0, apply("copysign", x, goal), x)
    moved = _neighbour(start, (x == 0) | ((x < goal) == (x > 0)))
    # Of two equal zeros, NumPy's float16 keeps the first, and the C library's types the second.
    same = x if x.dtype in HALVES else goal
    return where((x < goal) | (x > goal), moved, where(x == goal, same, x + goal))


def _spacing(x: Traced) -> Any:
    x = cast(x, x.dtype) + 0.0  # -0 counts as +0.
    # NumPy's float16 measures upward, and its other types away from zero.
    gap = _neighbour(x, x >= 0 if x.dtype == FLOAT16 else True) - x
    return where(apply("isfinite", x), gap, math.nan)


def _magnitude(n: Traced) -> Traced:
    return cast(abs(n), unsigned_like(n.dtype))


def _unsigned_gcd(a: Traced, b: Traced) -> Traced:
    """Stein's algorithm, in units of the lowest bit that is set. Each step drops a bit."""
    either = a | b
    unit = either & -either
    is_odd = (a & unit) != 0
    a, b = where(is_odd, a, b), where(is_odd, b, a)
    for _ in range(16 * a.dtype.itemsize):
        is_odd, least = (b & unit) != 0, apply("minimum", a, b)
        a, b = where(is_odd, least, a), where(is_odd, apply("maximum", a, b) - least, b) >> 1
    return a


def _gcd(a: Traced, b: Traced) -> Traced:
    return cast(_unsigned_gcd(_magnitude(a), _magnitude(b)), a.dtype)


def _lcm(a: Traced, b: Traced) -> Traced:
    first, second = _magnitude(a), _magnitude(b)
    return cast(first // _unsigned_gcd(first, second) * second, a.dtype)


def _bitwise_count(n: Traced) -> Traced:
    """The counts of neighbouring fields are added, in fields twice as wide each time."""
    counts, width = _magnitude(n), 1
    while width < 8 * n.dtype.itemsize:
        mask = _alternate_fields(counts.dtype, width)
        counts, width = (counts & mask) + ((counts >> width) & mask), 2 * width
    return cast(counts, UINT8)


def _alternate_fields(dtype: DType, width: int) -> Any:
    return dtype.type(np.iinfo(dtype).max // (2**width + 1))


# A formula for each result.
_UFUNCS: dict[str, tuple[Callable[..., Any], ...]] = {
    "bitwise_count": (_bitwise_count,),
    "conjugate": (partial(apply, "duplicate"),),
    "deg2rad": (partial(_in_degrees, np.deg2rad),),
    "degrees": (partial(_in_degrees, np.degrees),),
    "divmod": (partial(apply, "floor_divide"), partial(apply, "remainder")),
    "fabs": (abs,),
    "float_power": (partial(apply, "pow"),),
    "fmax": (partial(_ignoring_nan, "maximum"),),
    "fmin": (partial(_ignoring_nan, "minimum"),),
    "frexp": (_frexp_fraction, _frexp_exponent),
    "gcd": (_gcd,),
    "heaviside": (_heaviside,),
    "lcm": (_lcm,),
    "ldexp": (_ldexp,),
    "logaddexp2": (_logaddexp2,),
    "modf": (_modf_fraction, partial(apply, "trunc")),
    "nextafter": (_nextafter,),
    "rad2deg": (partial(_in_degrees, np.rad2deg),),
    "radians": (partial(_in_degrees, np.radians),),
    "signbit": (lambda x: apply("copysign", FLOAT32.type(1), x) < 0,),
    "spacing": (_spacing,),
}


@composition
def _ufunc(name: str, result: int, *operands: Any) -> Any:
    return _UFUNCS[name][result](*loop_operands(getattr(np, name), operands))


def _call(name: str, *operands: Any) -> Any:
    results = tuple(_ufunc(name, result, *operands) for result in range(len(_UFUNCS[name])))
    return results if len(results) > 1 else results[0]


def _rint(x: Traced) -> Traced:
    """np.rint, which unlike our `round` makes floats of integers. So does copysign."""
    return apply("round", apply("copysign", x, x) if x.recorder or x.dtype not in FLOATS else x)


NUMPY_FORMS.update({name: partial(_call, name) for name in _UFUNCS}, rint=_rint)
