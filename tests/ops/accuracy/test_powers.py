"""Small whole powers take products, and keep the bound and the bits of any other way to ask."""

from fractions import Fraction

import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits
from tilewise.verify.cases import Case
from tilewise.verify.measure import check_inputs

SHORT = [*(n for n in range(-8, 9) if n), -2.5, -1.5, -0.5, 1.5, 2.5]


def bases(dtype, exponent):
    """Of any size, and where the power is just subnormal, just finite or far too large."""
    info, random = np.finfo(dtype), np.random.default_rng(0)
    binades = [
        random.uniform(info.minexp - info.nmant, info.maxexp, 500),
        random.uniform(info.minexp - 3, info.minexp + 3, 1000) / exponent,
        random.uniform(info.maxexp - 1, info.maxexp + 60, 500) / exponent,
    ]
    with np.errstate(over="ignore"):
        x = (2.0 ** np.concatenate(binades)).astype(dtype)
    special = np.array([0, 1, np.inf, np.nan, info.max, info.smallest_subnormal], dtype)
    return np.concatenate([x * random.choice([-1, 1], len(x)).astype(dtype), special, -special])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_and_half_powers_keep_their_bounds(dtype):
    x = np.concatenate([bases(dtype, n) for n in SHORT])
    y = np.repeat(np.array(SHORT, dtype), len(x) // len(SHORT))
    for result in check_inputs(Case("pow", np.dtype(dtype), ("fast", "high")), [x, y]).values():
        assert not result.failures, result


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", "high"), ("float32", "fast"), ("float64", "high")]
)
@pytest.mark.parametrize("exponent", [-7, -2, 0.5, 2, 3, 8, 9, 2.5, -0.5, 3.5])
def test_an_exponent_gives_the_same_bits_as_a_constant_or_in_an_array(exponent, dtype, precision):
    x = bases(dtype, exponent)
    mixed = np.where(np.arange(len(x)) % 3 == 0, 1.7, exponent).astype(dtype)
    expected = tw.pow(x, np.full_like(x, exponent), precision=precision)
    assert_same_bits(tw.kernel(lambda x: x**exponent, precision=precision)(x), expected, [x])
    assert_same_bits(tw.pow(x, exponent, precision=precision), expected, [x])
    same = mixed == exponent
    assert_same_bits(tw.pow(x, mixed, precision=precision)[same], expected[same], [x[same]])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_that_is_a_float_comes_out_exactly(dtype):
    pairs = [(b, n) for b in (2, 3, 10, 0.5, -1.5) for n in range(-30, 31)]
    truth = [Fraction(b) ** n for b, n in pairs]
    fits = [Fraction(float(np.dtype(dtype).type(it))) == it for it in truth]
    x, y = np.array(pairs, dtype)[fits].T
    assert tw.pow(x, y).tolist() == [it for it, fit in zip(truth, fits, strict=True) if fit]


def test_a_whole_exponent_keeps_integers_and_a_float_one_does_not():
    x = np.arange(-3, 4, dtype=np.int32)
    for exponent in (2, 2.0, 3.0, 3):
        result, expected = tw.pow(x, exponent), np.power(x, exponent)
        assert result.dtype == expected.dtype and np.array_equal(result, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("halves", [-5, -3, -1, 3, 5])
def test_a_half_power_that_is_a_float_comes_out_exactly(halves, dtype):
    roots = 2.0 ** np.arange(-20, 21) if halves < 0 else np.arange(1.0, 27)
    found = tw.pow((roots * roots).astype(dtype), halves / 2)
    assert found.tolist() == [Fraction(root) ** halves for root in roots]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_inverse_cube_of_a_distance_takes_no_root(dtype):
    source = tw.kernel(lambda square: square**-1.5).source(np.ones(99, dtype), target="aarch64")
    assert "fsqrt" not in source
