"""pow."""

import math
import operator
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from tilewise.ir.dtypes import FLOAT32, FLOAT64
from tilewise.ir.node import CONSTANT, constant_value
from tilewise.ir.primitives import Primitive
from tilewise.ops import promotion
from tilewise.ops.definitions import NotApplicableError, Tensor, has_sign_bit, require, where
from tilewise.ops.numerics import exp, log, powers
from tilewise.ops.numerics.floats import flip_sign, sign_bit, two_product
from tilewise.ops.numerics.tiers import HALF_BITS, HIGH_BITS, refuse_exact
from tilewise.ops.numerics.value import Value, fma, rare, select, sqrt
from tilewise.ops.registry import Goal, composition, identity, register
from tilewise.ops.traced import PROMOTE, Traced, apply

# Up to this, a whole power is at most four products.
_LARGEST_UNROLLED_POWER = 8
# Each rounding in the products can cost 1 ULP, and `fast` has room for three.
_MOST_FAST_ROUNDINGS = 3
_LARGEST_HALF_POWER = 2.5
# The exponents that have cheaper ways.
_SIMPLE_EXPONENTS = tuple(
    sign * size
    for size in (0.5, 1.5, 2.5, *range(1, _LARGEST_UNROLLED_POWER + 1))
    for sign in (1, -1)
)

_Factor = TypeVar("_Factor", Value, Traced)


def _is_whole(y: Value) -> Value:
    return y.unary(Primitive.TRUNC) == y


def _by_logarithm(goal: Goal, x: Value, y: Value, is_one: Value | None = None) -> Value:
    """exp(y * log(x)), which is NaN for a negative x."""
    is_fast = goal.precision == "fast"
    if is_fast and goal.is_half:
        head, tail = log.log_everywhere(x, HIGH_BITS), None
    else:
        head, tail = powers.long_log(x)
        head = log.with_special_cases(head, x)
    product, error = two_product(head, y)
    p = exp.clamp(product if is_one is None else select(is_one, 0, product))
    if tail is None:
        power, reduced = exp.split(p, HALF_BITS)
        return power.times(reduced)
    return powers.exp_of_sum(p, select(p == product, fma(tail, y, error), 0), is_fast)


def _fractional_pow(goal: Goal, x: Value, y: Value) -> Value:
    """For a finite y that is not whole, which leaves one special case of Annex F."""
    return _by_logarithm(goal, select(x == -math.inf, math.inf, x), y)


def _general_pow(goal: Goal, x: Value, y: Value) -> Value:
    a, is_whole = abs(x), _is_whole(y)
    size = _by_logarithm(goal, a, y, (y == 0) | (a == 1))
    signed = select(is_whole & ~_is_whole(y * 0.5), flip_sign(size, sign_bit(x)), size)
    return select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)


def _by_products(x: _Factor, exponent: int) -> _Factor:
    if exponent == 1:
        return x
    half = _by_products(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _simple_pow(goal: Goal, x: Value, exponent: float) -> Value:
    if exponent == 0.5:
        return select(x == -math.inf, math.inf, abs(sqrt(x)))
    if exponent % 1:
        if goal.precision == "exact":
            refuse_exact(goal)
        if exponent == -0.5 and goal.precision == "fast":
            return 1 / _simple_pow(goal, x, 0.5)
        if exponent > -1:
            return powers.root_power(x, int(2 * exponent))
        value, ordinary = powers.inverse_root_power(x, int(-2 * exponent))
        assert ordinary is not None
        return rare(ordinary, value, lambda x: _fractional_pow(goal, x, x.like(exponent)), x)
    count = int(abs(exponent))
    roundings = count - 1 if exponent > 0 else 2 * count - 1
    is_fast = goal.precision == "fast" and (goal.is_half or roundings <= _MOST_FAST_ROUNDINGS)
    if roundings <= 1 or is_fast:
        return _by_products(x if exponent > 0 else 1 / x, count)
    if goal.precision == "exact":
        refuse_exact(goal)
    return powers.whole_power(x, int(exponent))


def _any_simple_pow(goal: Goal, x: Value, y: Value) -> Value:
    result = x
    for exponent in sorted(set(_SIMPLE_EXPONENTS) - {1}):
        result = select(y == exponent, _simple_pow(goal, x, exponent), result)
    return result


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
    if y.node.op == CONSTANT and (exponent := float(constant_value(y.node))) in _SIMPLE_EXPONENTS:
        return _simple_pow(goal, x, exponent)
    if goal.precision == "exact":
        refuse_exact(goal)
    if y.node.op == CONSTANT:
        is_fraction = math.isfinite(exponent) and not (2 * exponent).is_integer()
        return (_fractional_pow if is_fraction else _general_pow)(goal, x, y)
    twice = y + y
    # It is false for a NaN, which `!=` would not be. A processor takes the two as one comparison.
    is_ordinary = (twice.unary(Primitive.TRUNC) < twice) | (twice.unary(Primitive.TRUNC) > twice)
    return rare(is_ordinary, _fractional_pow(goal, x, y), partial(_pow_by_halves, goal), x, y)


def _pow_by_halves(goal: Goal, x: Value, y: Value) -> Value:
    """The result must not depend on whether the exponent is a constant."""
    is_short = _is_whole(y) & (abs(y) <= _LARGEST_UNROLLED_POWER)
    is_simple = (is_short | (_is_whole(y + y) & (abs(y) <= _LARGEST_HALF_POWER))) & (y != 0)
    return rare(~is_simple, _general_pow(goal, x, y), partial(_any_simple_pow, goal), x, y)


def _pow_reference(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        # With one exponent for all, NumPy would take 0.5 as a square root, wrong at -0 and -inf.
        return np.power(*map(np.array, np.broadcast_arrays(x, y)))
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _pow_gradient_by_base(g: Traced, x: Traced, y: Traced) -> Traced:
    # A constant exponent must stay one, or the gradient of x**2 would take a general power.
    exponent = y.node.args[0] if y.node.op == PROMOTE else y.node
    if exponent.op == CONSTANT and constant_value(exponent) != 0:
        return g * (y * x ** (float(constant_value(exponent)) - 1))
    # The zero of y = 0 outweighs an infinite power, and reaches each higher derivative as its g.
    factor, power = g * y, x ** (y - 1)
    return factor * where((factor == 0) & ~apply("isfinite", power), 0, power)


def _pow_gradient(g: Traced, result: Traced, x: Traced, y: Traced) -> tuple[Traced, Traced]:
    is_flat = ((x == 0) & (y >= 0)) | ((x == math.inf) & (y < 0))
    return _pow_gradient_by_base(g, x, y), g * (result * apply("log", where(is_flat, 1, x)))


def _composed_pow(x: Traced, y: Traced) -> Traced:
    """exp(y log|x|), whose error grows with the result's exponent, and then the special cases."""
    if y.node.op == CONSTANT:
        exponent = float(constant_value(y.node))
        if exponent == 0.5:
            return where(x == -math.inf, math.inf, apply("sqrt", x) + 0)
        if exponent.is_integer() and 0 < abs(exponent) <= _LARGEST_UNROLLED_POWER:
            base = x if exponent > 0 else apply("reciprocal", x)
            return _by_products(base, int(abs(exponent)))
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
    factors = [_by_products(x, whole)] if whole else []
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
    cheap_constants=_SIMPLE_EXPONENTS,
    fits=powers.log_fits(FLOAT32, terms=2) | powers.log_fits(FLOAT64, terms=4) | powers.ROOT_FITS,
    definitions=(
        composition(_composed_pow),
        identity("products and square roots", _pow_by_products, integers=True),
        identity("Exp, for a constant base", _pow_by_exp),
    ),
)
