"""A slice of an array that has been written to lies in what is left of the old one, or the new."""

import itertools

import numpy as np
import pytest

import tilewise as tw

# Each broadcasts against the whole array, so to take all of an operand for it raises no error.
READS = [np.s_[:1], np.s_[:, :1], np.s_[:1, :1], np.s_[2:3], np.s_[:, 3:]]


@pytest.mark.parametrize("written", [1, np.s_[1:], np.s_[:, 1:3], np.s_[1:3, 1:], np.s_[1::2]])
def test_a_slice_beside_a_write_has_its_own_elements_alone(written):
    def function(x, y):
        whole, part = x.copy(), x.copy()
        whole[written] = 0
        part[:] = y
        part[written] = 0
        return [x * array[read] for array, read in itertools.product((whole, part), READS)]

    x, y = np.arange(20.0).reshape(5, 4), np.arange(20.0).reshape(5, 4) * 100
    np.testing.assert_array_equal(tw.kernel(function, strict=True)(x, y), function(x, y))
