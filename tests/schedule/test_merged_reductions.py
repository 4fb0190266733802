"""A reduction whose order is free runs along several axes as along one."""

import numpy as np
import pytest

from tests.reduction_order import scrambled
from tests.schedule.programs import as_graph, program_of
from tilewise.ir.loops import leaves

IMAGE = np.random.default_rng(0).integers(-999, 999, (7, 9, 11, 3))
AXES = [(1, 2), (0, 2, 3), (1, 2, 3), (0, 1, 2, 3)]


@pytest.mark.parametrize("function", [np.max, np.sum, np.any, lambda x: np.ptp(x, (1, 2, 3))])
def test_it_is_one_loop(function):
    loops = leaves(program_of(lambda x: function(x), IMAGE).body)
    assert sum(loop.reduced_axis is not None for loop in loops) == 1


@pytest.mark.parametrize("axes", AXES)
def test_any_axes_in_any_layout(axes):
    def function(x, y):
        spread = x - x.max(axes, keepdims=True)
        return np.ptp(x, axes), (spread * y).sum(axes), x.sum(axes[1:])[..., ::-1].max()

    kernel, rng = as_graph(function), np.random.default_rng(1)
    large = rng.integers(-999, 999, (9, 40, 50, 5))
    for x in (IMAGE, IMAGE[:, 1:], IMAGE.T, scrambled(IMAGE, rng), large):
        for y in (x[::-1].copy(), x[0, 0, 0]):
            assert all(map(np.array_equal, kernel(x, y), function(x, y)))
