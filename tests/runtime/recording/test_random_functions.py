"""Random functions with state, side effects, branches, containers and unfusable calls."""

import pytest

from tests.python_programs import differences


@pytest.mark.parametrize("seed", range(60))
def test_on_small_arrays(seed):
    assert differences(seed) is None


@pytest.mark.parametrize("seed", range(300, 340))
def test_with_all_fused_that_can_be(seed):
    assert differences(seed, precision="high") is None


@pytest.mark.parametrize("seed", range(1000, 1016))
def test_on_arrays_that_are_worth_recording(seed):
    assert differences(seed, (40, 900), calls=5) is None


@pytest.mark.parametrize("seed", range(2000, 2060))
def test_at_many_sizes(seed):
    options = {} if seed % 4 else {"precision": "high"}
    assert differences(seed, (6, 6), calls=25, resizes=True, **options) is None
