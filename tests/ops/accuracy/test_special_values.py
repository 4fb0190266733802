"""Zeros, infinities, NaN and exact points, written out from Annex F and not from a library.

The special functions that C lacks have SciPy's values.
"""

import itertools
import math

import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits, offers_exact
from tilewise.ir.dtypes import FLOAT64, FLOATS
from tilewise.ops.registry import OPS, PRECISIONS
from tilewise.runtime.functions import op_kernel
from tilewise.verify.ulps import ulp_errors

INF, NAN, PI = math.inf, math.nan, math.pi

# The results at +0, -0, +inf and -inf, then at other points.
UNARY = {
    "abs": (0.0, 0.0, INF, INF, {}),
    "acos": (PI / 2, PI / 2, NAN, NAN, {1: 0.0, -1: PI, 1.5: NAN, -1.5: NAN}),
    "acosh": (NAN, NAN, INF, NAN, {1: 0.0, 0.5: NAN, -2: NAN}),
    "asin": (0.0, -0.0, NAN, NAN, {1: PI / 2, -1: -PI / 2, 1.5: NAN, -1.5: NAN}),
    "asinh": (0.0, -0.0, INF, -INF, {}),
    "atan": (0.0, -0.0, PI / 2, -PI / 2, {1: PI / 4}),
    "atanh": (0.0, -0.0, NAN, NAN, {1: INF, -1: -INF, 1.5: NAN, -1.5: NAN}),
    "cbrt": (0.0, -0.0, INF, -INF, {}),
    "ceil": (0.0, -0.0, INF, -INF, {-0.5: -0.0}),
    "cos": (1, 1, NAN, NAN, {}),
    "cosh": (1, 1, INF, INF, {1000: INF, -1000: INF}),
    "digamma": (-INF, INF, INF, NAN, {-1: NAN, -2048: NAN}),
    "duplicate": (0.0, -0.0, INF, -INF, {}),
    "erf": (0.0, -0.0, 1, -1, {}),
    "erfc": (1, 1, 0.0, 2, {1000: 0.0}),
    "erfinv": (0.0, -0.0, NAN, NAN, {1: INF, -1: -INF, 1.5: NAN, -1.5: NAN}),
    "exp": (1, 1, INF, 0.0, {1000: INF, -1000: 0.0}),
    "exp2": (1, 1, INF, 0.0, {2048: INF, -2048: 0.0}),
    "expm1": (0.0, -0.0, INF, -1, {1000: INF}),
    "floor": (0.0, -0.0, INF, -INF, {0.5: 0.0}),
    "gamma": (INF, -INF, INF, NAN, {1: 1, 2: 1, 6: 120, -1: NAN, -2048: NAN, 200: INF}),
    "gelu": (0.0, -0.0, INF, -0.0, {-1000: -0.0}),
    "gelu_tanh": (0.0, -0.0, INF, -0.0, {-1000: -0.0}),
    "hub": (0.0, -0.0, INF, -INF, {}),
    "lgamma": (INF, INF, INF, INF, {1: 0.0, 2: 0.0, -1: INF, -2048: INF}),
    "log": (-INF, -INF, INF, NAN, {1: 0.0, -1: NAN}),
    "log10": (-INF, -INF, INF, NAN, {1: 0.0, -1: NAN}),
    "log1p": (0.0, -0.0, INF, NAN, {-1: -INF, -2: NAN}),
    "log2": (-INF, -INF, INF, NAN, {1: 0.0, -1: NAN}),
    "log_ndtr": (-math.log(2), -math.log(2), -0.0, -INF, {1000: -0.0}),
    "logit": (-INF, -INF, NAN, NAN, {0.5: 0.0, 1: INF, 1.5: NAN, -0.5: NAN}),
    "ndtr": (0.5, 0.5, 1, 0.0, {-1000: 0.0, 1000: 1}),
    "ndtri": (-INF, -INF, NAN, NAN, {0.5: 0.0, 1: INF, 1.5: NAN, -0.5: NAN}),
    "negative": (-0.0, 0.0, -INF, INF, {}),
    "reciprocal": (INF, -INF, 0.0, -0.0, {}),
    "relu": (0.0, 0.0, INF, 0.0, {-1: 0.0}),
    "round": (0.0, -0.0, INF, -INF, {-0.5: -0.0, 0.5: 0.0, 1.5: 2, 2.5: 2}),
    "rsqrt": (INF, -INF, 0.0, NAN, {-1: NAN}),
    "sigmoid": (0.5, 0.5, 1, 0.0, {-1000: 0.0}),
    "sign": (0.0, 0.0, 1, -1, {}),
    "silu": (0.0, -0.0, INF, -0.0, {-1000: -0.0}),
    "sin": (0.0, -0.0, NAN, NAN, {}),
    "sinh": (0.0, -0.0, INF, -INF, {1000: INF, -1000: -INF}),
    "softplus": (math.log(2), math.log(2), INF, 0.0, {-1000: 0.0}),
    "sqrt": (0.0, -0.0, INF, NAN, {-1: NAN}),
    "square": (0.0, 0.0, INF, INF, {}),
    "tan": (0.0, -0.0, NAN, NAN, {}),
    "tanh": (0.0, -0.0, 1, -1, {}),
    "trunc": (0.0, -0.0, INF, -INF, {-0.5: -0.0}),
}

SIZES = (0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 255.0, 2048.0, INF)
VALUES = (*SIZES, *(-size for size in SIZES), NAN)


def is_negative(x):
    return math.copysign(1, x) < 0


# Each rule gives None for a pair that is not special.
def pow_rule(x, y):
    is_odd = math.isfinite(y) and y % 2 == 1
    if y == 0 or x == 1 or (x == -1 and math.isinf(y)):
        return 1.0
    if math.isnan(x) or math.isnan(y):
        return NAN
    if math.isinf(y):
        return INF if (abs(x) > 1) == (y > 0) else 0.0
    if x == 0 or math.isinf(x):
        size = INF if (x == 0) == (y < 0) else 0.0
        return math.copysign(size, x) if is_odd else size
    return NAN if x < 0 and not y.is_integer() else None


def atan2_rule(y, x):
    if math.isnan(x) or math.isnan(y):
        return NAN
    if math.isinf(y):
        return math.copysign({INF: PI / 4, -INF: 3 * PI / 4}.get(x, PI / 2), y)
    if y == 0 or math.isinf(x):
        return math.copysign(PI if is_negative(x) else 0.0, y)
    return math.copysign(PI / 2, y) if x == 0 else None


def hypot_rule(x, y):
    if math.isinf(x) or math.isinf(y):
        return INF
    if math.isnan(x) or math.isnan(y):
        return NAN
    return abs(x + y) if x == 0 or y == 0 else None


def logaddexp_rule(x, y):
    if math.isnan(x) or math.isnan(y):
        return NAN
    return max(x, y) if (math.isinf(x) or math.isinf(y)) and max(x, y) != 0 else None


def xlogy_rule(x, y):
    if math.isnan(y):
        return NAN
    if x == 0:
        return 0.0
    logarithm = NAN if y < 0 else {0: -INF, 1: 0.0, INF: INF}.get(y)
    if logarithm is None:
        return None if math.isfinite(x) else x * (y - 1)
    return x * logarithm


def fmod_rule(x, y):
    if not math.isfinite(x) or math.isnan(y) or y == 0:
        return NAN
    return x if x == 0 or math.isinf(y) else None


def ordered_rule(choose):
    def rule(x, y):
        if math.isnan(x) or math.isnan(y):
            return NAN
        return choose(x, y, key=lambda it: (it, not is_negative(it)))

    return rule


BINARY = {
    "pow": pow_rule,
    "atan2": atan2_rule,
    "hypot": hypot_rule,
    "logaddexp": logaddexp_rule,
    "xlogy": xlogy_rule,
    "fmod": fmod_rule,
    "minimum": ordered_rule(min),
    "maximum": ordered_rule(max),
}


def check(name, points):
    """A result that is a float must be met exactly; pi and the like within the bound."""
    op = OPS[name]
    *operands, expected = np.array(points).T
    is_exact = np.isnan(expected) | (expected.astype(np.float16) == expected)
    for dtype, precision in itertools.product(FLOATS, PRECISIONS):
        if precision == "exact" and op.precise and (dtype == FLOAT64 or not offers_exact(name)):
            continue
        inputs = [operand.astype(dtype) for operand in operands]
        results = op_kernel(name, precision)(*inputs)
        at = [array[is_exact] for array in inputs]
        assert_same_bits(results[is_exact], expected[is_exact].astype(dtype), at)
        if dtype == FLOAT64:
            bound = op.bound(dtype, precision) if precision == "fast" else 1
            np.testing.assert_allclose(results, expected, rtol=max(bound, 1) * 2**-52)
        else:
            assert ulp_errors(results, expected.copy()).max() <= op.bound(dtype, precision)


def test_every_unary_op_that_gives_floats_is_listed():
    predicates = {"isfinite", "isinf", "isnan", "logical_not", "bitwise_invert"}
    assert set(UNARY) == {name for name, op in OPS.items() if op.arity == 1} - predicates


@pytest.mark.parametrize("name", UNARY)
def test_special_values_of_a_unary_op(name):
    *results, others = UNARY[name]
    check(name, [*zip((0.0, -0.0, INF, -INF), results, strict=True), (NAN, NAN), *others.items()])


@pytest.mark.parametrize("name", BINARY)
def test_special_values_of_a_binary_op(name):
    points = [(x, y, BINARY[name](x, y)) for x, y in itertools.product(VALUES, VALUES)]
    check(name, [point for point in points if point[2] is not None])


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, 0.5, -0.5])
def test_a_constant_exponent_follows_the_same_rules(exponent):
    points = [(x, pow_rule(x, float(exponent))) for x in VALUES]
    x, expected = np.float32([point for point in points if point[1] is not None]).T
    assert_same_bits(tw.kernel(lambda x: x**exponent)(x), expected, [x])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_clip_passes_nan_on_and_orders_the_zeros(dtype):
    points = [
        (NAN, 0, 1, NAN),
        (0.5, NAN, 1, NAN),
        (0.5, 0, NAN, NAN),
        (-0.0, 0.0, 1, 0.0),
        (0.0, -1, -0.0, -0.0),
        (-INF, -1, 1, -1),
    ]
    x, low, high, expected = np.array(points).astype(dtype).T
    assert_same_bits(tw.clip(x, low, high), expected, [x, low, high])
