"""pow, rsqrt and hypot."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from tilewise.ir.dtypes import FLOAT32, FLOAT64
from tilewise.ir.node import CONSTANT, Node, constant, constant_value
from tilewise.ir.primitives import Primitive
from tilewise.ops import promotion
from tilewise.ops.definitions import (
    FILL_LIKE,
    NotApplicableError,
    Tensor,
    has_sign_bit,
    require,
    where,
)
from tilewise.ops.numerics.exp import wide_exp
from tilewise.ops.numerics.floats import flip_sign, is_within, sign_bit
from tilewise.ops.numerics.log import wide_log
from tilewise.ops.numerics.tiers import Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma, select, sqrt
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import Goal, composition, identity, register
from tilewise.ops.slopes import Direction
from tilewise.ops.traced import PROMOTE, Traced, apply

# Within these, a square root's residual is normal.
_MODERATE = (2.0**-100, 2.0**100)
# exp magnifies the relative error of its argument, which stays under 2**7, by that argument.
_EXTRA_LOG_BITS = 9
# Up to this, a whole power is at most four products.
_LARGEST_UNROLLED_POWER = 8


def _is_whole(y: Value) -> Value:
    return y.unary(Primitive.TRUNC) == y


def _wide_pow(x: Wide, y: Wide) -> Wide:
    """exp(y * log|x|), with the signs and special cases of Annex F."""
    base, power = x.head, y.head
    argument = wide_log(abs(x).good_to(x.bits + _EXTRA_LOG_BITS)).head * power
    is_one = (power == 0) | (base == 1) | ((base == -1) & (abs(power) == math.inf))
    size = wide_exp(x.like(select(is_one, 0, argument))).head
    is_odd = _is_whole(power) & ~_is_whole(power * 0.5)
    is_complex = (base < 0) & (base > -math.inf) & ~_is_whole(power)
    signed = select(is_odd, flip_sign(size, sign_bit(base)), size)
    return x.like(select(is_complex, math.nan, signed))


def _fast_pow(x: Value, y: Value, bits: int) -> Estimate:
    return Estimate(_wide_pow(Wide.of(x, bits), Wide.of(y, bits)).head.to(x.dtype))


_general_pow = Tiers(_wide_pow, "pow", fast=_fast_pow)


def _simple_powers(goal: Goal) -> dict[float, Callable[[Value], Value]]:
    """Exponents with cheaper ways, taken whether or not the exponent is a constant."""
    powers: dict[float, Callable[[Value], Value]] = {
        1: lambda x: x,
        2: lambda x: x * x,
        -1: lambda x: 1 / x,
        0.5: lambda x: select(x == -math.inf, math.inf, abs(sqrt(x))),
    }
    if goal.dtype != FLOAT64 and goal.precision == "fast":
        powers[3] = lambda x: x * x * x
    elif goal.dtype != FLOAT64 and goal.precision == "high":
        powers[3] = lambda x: (x.to(FLOAT64) * x.to(FLOAT64) * x.to(FLOAT64)).to(FLOAT32)
    return powers


def _integer_pow(x: Value, y: Value) -> Value:
    """By squaring, wrapping around. A negative power is truncated: 0, unless x is 1 or -1."""
    result, square = x.like(1), x
    for bit in range(8 * x.dtype.itemsize):
        mask = x.like(np.array(1 << bit, np.uint64).astype(x.dtype).item())
        result = select(y & mask == 0, result, result * square)
        square = square * square
    return select((y < 0) & (abs(x) != 1), 0, result)


def _pow(goal: Goal, x: Value, y: Value) -> Value:
    if not x.is_float:
        return _integer_pow(x, y)
    simple = _simple_powers(goal)
    if y.node.op == CONSTANT and (way := simple.get(float(constant_value(y.node)))):
        return way(x)
    result = _general_pow(goal, x, y)
    for exponent, way in simple.items():
        result = select(y == exponent, way(x), result)
    return result


def _pow_reference(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        # With one exponent for all, NumPy would take 0.5 as a square root, wrong at -0 and -inf.
        return np.power(*map(np.array, np.broadcast_arrays(x, y)))
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _pow_gradient_by_base(g: Traced, x: Traced, y: Traced) -> Traced:
    # A constant exponent must stay one, or the slope of x**2 would take a general power.
    exponent = y.node.args[0] if y.node.op == PROMOTE else y.node
    if exponent.op == CONSTANT and constant_value(exponent) != 0:
        return g * (y * x ** (float(constant_value(exponent)) - 1))
    # The zero of y = 0 outweighs an infinite power, and reaches each higher derivative as its g.
    factor, power = g * y, x ** (y - 1)
    return factor * where((factor == 0) & ~apply("isfinite", power), 0, power)


def _pow_gradient(g: Traced, result: Traced, x: Traced, y: Traced) -> tuple[Traced, Traced]:
    is_flat = ((x == 0) & (y >= 0)) | ((x == math.inf) & (y < 0))
    return _pow_gradient_by_base(g, x, y), g * (result * apply("log", where(is_flat, 1, x)))


def _hypot_gradient(g: Traced, _: Traced, a: Traced, b: Traced) -> tuple[Traced, Traced]:
    """(a, b) / hypot(a, b), and 0 at the origin, as for abs."""
    point = Direction.of(a, b)
    cosine = apply("rsqrt", 1 + point.ratio * point.ratio)
    return point.scaled(g * apply("sign", point.longer) * cosine)


def _whole_power(x: Traced, exponent: int) -> Traced:
    if exponent == 1:
        return x
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _composed_pow(x: Traced, y: Traced) -> Traced:
    """exp(y log|x|), whose error grows with the result's exponent, and then the special cases."""
    if y.node.op == CONSTANT:
        exponent = float(constant_value(y.node))
        if exponent == 0.5:
            return where(x == -math.inf, math.inf, apply("sqrt", x) + 0)
        if exponent.is_integer() and 0 < abs(exponent) <= _LARGEST_UNROLLED_POWER:
            base = x if exponent > 0 else apply("reciprocal", x)
            return _whole_power(base, int(abs(exponent)))
    size = apply("exp", where((abs(x) == 1) | (y == 0), 0, y * apply("log", abs(x))))
    is_whole = apply("floor", y) == y
    is_odd = is_whole & (apply("floor", y * 0.5) * 2 != y)
    signed = where(is_odd & has_sign_bit(x), -size, size)
    result = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)
    return result if y.node.op == CONSTANT else where(y == 2, x * x, result)


def _pow_by_products(x: Tensor, y: Tensor) -> Traced:
    power = y.as_scalar(beside=x)
    require(0 < abs(power) <= _LARGEST_UNROLLED_POWER and (4 * power).is_integer())
    whole, quarters = divmod(int(4 * abs(power)), 4)
    factors = [_whole_power(x, whole)] if whole else []
    if quarters:
        root = apply("sqrt", x)
        factors += [root] if quarters & 2 else []
        factors += [apply("sqrt", root)] if quarters & 1 else []
    product: Traced = reduce(operator.mul, factors)
    return product if power > 0 else apply("reciprocal", product)


def _pow_by_exp(x: Tensor, y: Tensor) -> Traced:
    base = x.constant
    if base is None or not np.all(base > 0) or x.dtype != y.dtype:
        raise NotApplicableError
    return apply("exp", y * np.log(base.astype(FLOAT64)))


def _high_rsqrt(x: Value) -> Estimate:
    """1 / sqrt(x), mended by the exact residuals of the root and of the division."""
    root = sqrt(x)
    y = 1 / root
    relative_error = fma(fma(-root, root, x) * y, y * -0.5, fma(-root, y, 1))
    return Estimate(fma(y, relative_error, y), is_within(x, *_MODERATE))


def _wide_hypot(x: Wide, y: Wide) -> Wide:
    infinite = (abs(x.head) == math.inf) | (abs(y.head) == math.inf)
    return x.times_plus(x, y * y).sqrt().where(infinite, math.inf)


def _fast_hypot(x: Value, y: Value, _: int) -> Estimate:
    total = fma(x, x, y * y)
    return Estimate(sqrt(total), is_within(total, *_MODERATE))


def _composed_rsqrt(x: Traced) -> Traced:
    root = apply("sqrt", x)
    return Traced(Node(FILL_LIKE, root.dtype, (constant(1, FLOAT32), root.node))) / root


def _composed_hypot(a: Traced, b: Traced) -> Traced:
    larger, smaller = apply("maximum", abs(a), abs(b)), apply("minimum", abs(a), abs(b))
    ratio = where(larger == 0, 0, smaller / larger)
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)
    return where(is_infinite, math.inf, larger * apply("sqrt", ratio * ratio + 1))


register(
    "pow",
    "x1 to the power x2.",
    arity=2,
    rule=promotion.arithmetic,
    expand=_pow,
    reference=_pow_reference,
    precise=lambda mp, x, y: mp.power(x, y),
    derivative=_pow_gradient,
    onnx="Pow",
    ufunc="power",
    definitions=(
        composition(_composed_pow),
        identity("products and square roots", _pow_by_products, integers=True),
        identity("Exp, for a constant base", _pow_by_exp),
    ),
)
register(
    "rsqrt",
    "1 / sqrt(x).",
    expand=Tiers(
        lambda x: 1 / x.sqrt(),
        lambda x: 1 / sqrt(x),
        high=_high_rsqrt,
        fast=lambda x, _: Estimate(1 / sqrt(x)),
    ),
    reference=lambda x: 1 / np.sqrt(x),
    precise=lambda mp, x: 1 / mp.sqrt(x),
    derivative=lambda g, y, x: g * (y * -0.5 * y * y),
    definitions=(composition(_composed_rsqrt),),
)
register(
    "hypot",
    "sqrt(x1**2 + x2**2), without overflow.",
    expand=Tiers(_wide_hypot, "hypot", fast=_fast_hypot),
    reference=np.hypot,
    precise=lambda mp, a, b: mp.hypot(a, b),
    derivative=_hypot_gradient,
    definitions=(composition(_composed_hypot),),
)
