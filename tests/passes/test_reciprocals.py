import numpy as np
import pytest

import tilewise as tw

_EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 1.7e308, -1e300, 2.0**-500, 2.0**499]
_EDGES += [1e-45, 1e-39, 3.3e38, 2.0**-62, -(2.0**62), 2.0**64]
divide = tw.kernel(lambda x, by: x / by, precision="fast")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("divisor", [3.0, -1.3, 49, 0.25, 1 - 2.0**-53, *_EDGES])
def test_the_quotient_is_numpys(divisor, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    binades = rng.integers(info.minexp - info.nmant, info.maxexp - 2, 20_000)
    with np.errstate(all="ignore"):
        spread = rng.standard_normal(20_000) * 2.0**binades
        x = np.concatenate([spread, _EDGES, np.arange(999.0) * divisor]).astype(dtype)
        found, wanted = divide(x, divisor), x / divisor
    is_tiny = abs(wanted) < 2.0 ** (info.minexp + info.nmant + 1)
    np.testing.assert_array_equal(found[~is_tiny], wanted[~is_tiny])
    np.testing.assert_array_max_ulp(found[is_tiny], wanted[is_tiny], 1)
    assert (np.signbit(found) == np.signbit(wanted))[wanted == wanted].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_it_multiplies_at_fast_alone(dtype):
    precise, x = tw.kernel(lambda x, by: x / by), np.ones(99, dtype)
    assert "fmla" in divide.source(x, 3.0, target="aarch64")
    assert "fmla" not in precise.source(x, 3.0, target="aarch64")
