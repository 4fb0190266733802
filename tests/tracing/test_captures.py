"""Whatever the dtype, a kernel keeps the values that it captured at its first call."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import tilewise as tw

SCALE = 2
FIRST, LATER = np.ones(1, np.float32), np.ones(1, np.float64)


def helper(x):
    return x * SCALE


@pytest.mark.parametrize("function", [helper, lambda x: sum(helper(x) for _ in range(1))])
def test_a_global_keeps_its_first_value(function, monkeypatch):
    kernel = tw.kernel(function)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert kernel(FIRST) == 3
    monkeypatch.setitem(globals(), "SCALE", 4)
    assert kernel(FIRST) == kernel(LATER) == pickle.loads(pickle.dumps(kernel))(np.int8(1)) == 3
    assert tw.kernel(function)(LATER) == SCALE == 4


def test_a_closure_keeps_its_first_values_and_functions():
    runs, shift, activation = 0, 1, tw.abs

    @tw.kernel
    def shifted(x):
        nonlocal runs
        runs += 1
        return activation(x) + shift

    assert shifted(FIRST) == 2
    shift, activation = 5, tw.negative
    assert (shifted(LATER), runs, shift) == (2, 2, 5)


def test_a_change_inside_an_object_is_refused_by_name():
    class Layer:
        gain = 2

        def forward(self, x):
            return x * self.gain

    layer, settings = Layer(), SimpleNamespace(gains={"low": [2]})
    kernels = {
        r"self\.gain was 2": tw.kernel(layer.forward),
        r"settings\.gains\['low'\]\[0\] was 2": tw.kernel(lambda x: x * settings.gains["low"][0]),
    }
    assert all(kernel(FIRST) == kernel(np.int8(1)) == 2 for kernel in kernels.values())
    layer.gain = settings.gains["low"][0] = 3
    for message, kernel in kernels.items():
        assert kernel(FIRST) == 2
        with pytest.raises(ValueError, match=message):
            kernel(LATER)
