import numpy as np
import pytest

import tilewise as tw

_EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 1.7e308, -1e300, 2.0**-500, 2.0**499]
divide = tw.kernel(lambda x, by: x / by, precision="fast")


@pytest.mark.parametrize("divisor", [3.0, -1.3, 49, 0.25, 1 - 2.0**-53, *_EDGES])
def test_the_quotient_is_numpys(divisor):
    rng = np.random.default_rng(0)
    spread = rng.standard_normal(20_000) * 2.0 ** rng.integers(-1070, 1022, 20_000)
    with np.errstate(all="ignore"):
        x = np.concatenate([spread, _EDGES, np.arange(999.0) * divisor])
        found, wanted = divide(x, divisor), x / divisor
    is_tiny = abs(wanted) < 2.0**-969
    np.testing.assert_array_equal(found[~is_tiny], wanted[~is_tiny])
    np.testing.assert_array_max_ulp(found[is_tiny], wanted[is_tiny], 1)
    assert (np.signbit(found) == np.signbit(wanted))[wanted == wanted].all()


def test_it_multiplies_at_fast_alone():
    precise = tw.kernel(lambda x, by: x / by)
    assert "fmla" in divide.source(np.ones(99), 3.0, target="aarch64")
    assert "fmla" not in precise.source(np.ones(99), 3.0, target="aarch64")
