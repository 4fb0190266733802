"""The special functions at their poles, beside their zeros, and where their tables join."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special

import tilewise as tw
from tests.numbers import SPECIAL_FUNCTIONS, assert_same_bits
from tilewise.ops.registry import OPS
from tilewise.verify.boundaries import around
from tilewise.verify.cases import select_cases
from tilewise.verify.measure import check_inputs

DTYPES = (np.float32, np.float64)
UNARY = [name for name in SPECIAL_FUNCTIONS if OPS[name].arity == 1]


def of_scipy(name):
    return getattr(scipy.special, name.replace("lgamma", "gammaln"))


def ulp_error(result, true):
    return float(abs(mpmath.mpf(float(result)) - true)) / float(np.spacing(abs(result)))


@pytest.mark.parametrize("name", UNARY)
def test_poles_and_the_outside_of_the_domain_are_scipys(name):
    x = np.array([0, 1, -1, 2, -2, -7, 1.5, -1e300, -(2.0**52), 1e308, np.inf, -np.inf, np.nan])
    expected = of_scipy(name)(x)
    if name == "lgamma":
        expected[x == -np.inf] = np.inf  # Here SciPy's is not C's.
    special = ~np.isfinite(expected) | (expected == 0)
    assert_same_bits(getattr(tw, name)(x)[special], expected[special], [x[special]])


@pytest.mark.parametrize("name", SPECIAL_FUNCTIONS)
def test_scipys_ufunc_works_inside_a_kernel(name):
    operands = [np.linspace(0.01, 0.99, 50)] * OPS[name].arity
    found = tw.kernel(lambda *values: of_scipy(name)(*values))(*operands)
    assert_same_bits(found, getattr(tw, name)(*operands))
    np.testing.assert_allclose(found, of_scipy(name)(*operands), rtol=1e-14)


@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 14), (np.float64, 23)])
def test_gamma_is_exact_where_a_factorial_is_a_float(dtype, count):
    gamma = tw.kernel(lambda x: scipy.special.gamma(x), strict=True)
    assert gamma(np.arange(1, count + 1, dtype=dtype)).tolist() == list(
        map(math.factorial, range(count))
    )
    x = np.linspace(-30.3, 30.3, 200, dtype=dtype)
    np.testing.assert_allclose(gamma(x), scipy.special.gamma(x), rtol=20 * np.finfo(dtype).eps)


def test_integers_give_floats():
    factorials = np.exp(tw.lgamma(np.arange(1, 12)))
    np.testing.assert_allclose(factorials, np.cumprod([1, *range(1, 11)]), rtol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "true", "zero"),
    [
        ("lgamma", mpmath.loggamma, 1),
        ("lgamma", mpmath.loggamma, 2),
        ("digamma", mpmath.digamma, 1.4616321449683622),
        ("logit", lambda p: mpmath.log(p / (1 - p)), 0.5),
        ("ndtri", lambda p: mpmath.erfinv(2 * p - 1) * mpmath.sqrt(2), 0.5),
    ],
)
def test_the_floats_beside_a_zero_keep_all_their_digits(name, true, zero, dtype):
    x = dtype(zero) + np.spacing(dtype(zero)) * dtype([-1000, -3, -1, -0.5, 1, 2, 1000])
    with mpmath.workprec(200):
        for point, result in zip(x, getattr(tw, name)(x), strict=True):
            assert ulp_error(result, true(mpmath.mpf(float(point)))) <= 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", UNARY)
def test_every_edge_between_two_pieces_of_a_table_is_seamless(name, dtype):
    edges = np.outer(2.0 ** np.arange(-1, 10), np.arange(16, 32) / 16).ravel()
    tails = np.exp(-edges)
    x = around(
        np.concatenate([edges, edges - 1, tails, 1 - tails, 1 - 2 * tails]), np.dtype(dtype), 3
    )
    (case,) = select_cases([name], x.dtype.name)
    assert not any(tally.failures for tally in check_inputs(case, [x]).values())
