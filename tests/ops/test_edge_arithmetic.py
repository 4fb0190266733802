"""Division and integer ops where hardware traps, wraps or rounds."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

import tilewise as tw

INTEGERS = [np.dtype(kind + size) for kind in "iu" for size in "1248"]


def truncated_remainder(a, b):
    return abs(a) % abs(b) * (1 if a > 0 else -1)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_division_by_zero_gives_zero(dtype):
    low, high, width = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), 8 * dtype.itemsize
    near = {low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, width - 1, width, high // 2, high - 1, high}
    values = sorted(n for n in near if n >= low)
    rules = {
        tw.add: operator.add,
        tw.subtract: operator.sub,
        tw.multiply: operator.mul,
        tw.floor_divide: lambda a, b: b and a // b,
        tw.remainder: lambda a, b: b and a % b,
        tw.fmod: lambda a, b: b and truncated_remainder(a, b),
        tw.bitwise_left_shift: lambda a, b: a << b if 0 <= b < width else 0,
        tw.bitwise_right_shift: lambda a, b: a >> (b if 0 <= b < width else width),
        lambda a, b: abs(a) - -b: lambda a, b: abs(a) + b,
    }
    x = np.array(values, dtype)
    results = tw.kernel(lambda a, b: [op(a, b) for op in rules])(x[:, None], x)
    for (op, rule), result in zip(rules.items(), results, strict=True):
        expected = [[(rule(a, b) - low) % 2**width + low for b in values] for a in values]
        assert result.dtype == dtype and result.tolist() == expected, op.__name__


def test_integer_powers_wrap():
    base, power = np.arange(-5, 6, dtype=np.int16)[:, None], np.arange(40, dtype=np.int16)
    np.testing.assert_array_equal(tw.pow(base, power), base**power, strict=True)


def test_integers_of_any_two_types_compare_exactly():
    signed, unsigned = (
        np.array([-1, 2**63 - 1, 2**53]),
        np.array([2**64 - 1, 2**63, 2**53 + 1], "u8"),
    )
    assert tw.less(signed, unsigned).all() and not tw.equal(signed, unsigned).any()
    small = np.array([0, 255], np.uint8)
    assert tw.less(small, 300).all() and tw.greater(small, -1).all()


def float_pairs(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    marks = [0, info.smallest_subnormal, 3 * info.smallest_subnormal, info.smallest_normal]
    marks = np.array([*marks, 0.1, 1, 3, 7.5, info.max, np.inf, np.nan], dtype)
    marks = np.concatenate([marks, -marks])
    anything = np.frombuffer(rng.bytes(4000 * info.bits // 8), dtype).reshape(2, -1)
    ordinary = (rng.normal(size=(2, 2000)) * [[100], [1]]).astype(dtype)
    return np.hstack([np.reshape(np.meshgrid(marks, marks), (2, -1)), anything, ordinary])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", ["fmod", "remainder"])
def test_float_remainders_are_numpys_to_the_bit(name, dtype):
    a, b = float_pairs(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a, b)
    actual = getattr(tw, name)(a, b)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floor_divide_is_the_floor_of_the_exact_quotient(dtype):
    a, b = float_pairs(dtype)
    actual = tw.floor_divide(a, b)
    with np.errstate(all="ignore"):
        special = ~(np.isfinite(a) & np.isfinite(b)) | (a == 0) | (b == 0)
        np.testing.assert_array_equal(actual[special], (a // b)[special])
        held = ~special & (abs(a / b) < 2.0 ** (np.finfo(dtype).nmant - 2))
    pairs = zip(a[held].tolist(), b[held].tolist(), strict=True)
    assert actual[held].tolist() == [math.floor(Fraction(x) / Fraction(y)) for x, y in pairs]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floor_divide_is_right_up_to_the_last_whole_float(dtype):
    """NumPy's own is off by one for some of these."""
    rng, last = np.random.default_rng(0), 2.0 ** (np.finfo(dtype).nmant + 1)
    b = (rng.uniform(0.1, 10, 2000) * rng.choice([-1, 1], 2000)).astype(dtype)
    a = (b * rng.uniform(-0.99, 0.99, 2000) * last).astype(dtype)
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    assert tw.floor_divide(a, b).tolist() == [Fraction(x) // Fraction(y) for x, y in pairs]
