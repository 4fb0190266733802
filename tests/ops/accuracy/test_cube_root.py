from fractions import Fraction

import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits


@pytest.mark.parametrize(("dtype", "roots"), [("float32", 256), ("float64", 2**17)])
def test_cubes_give_their_roots_at_every_size(dtype, roots):
    info = np.finfo(dtype)
    whole = np.arange(-roots, roots, dtype=dtype)
    for power in ((info.minexp - info.nmant) // 3 + 1, -20, 0, info.maxexp // 3 - 18):
        root = np.ldexp(whole, power)
        assert_same_bits(tw.cbrt(root * root * root), root)


def test_float64_is_within_0_501_ulp_in_every_binade():
    fractions = np.random.default_rng(0).uniform(1, 2, 2098)
    x = np.append(np.ldexp(fractions, np.arange(-1074, 1024)), np.finfo(float).max)
    for number, root in zip(x, tw.cbrt(x), strict=True):
        margin = Fraction(np.spacing(root)) * Fraction(501, 1000)
        assert (Fraction(root) - margin) ** 3 < Fraction(number) < (Fraction(root) + margin) ** 3


def test_numpys_cbrt_works_in_a_kernel():
    assert tw.kernel(lambda x: np.cbrt(x) + 1)(np.float32([-27, 8])).tolist() == [-2, 3]
