"""A slice of an array that has been written to lies in what is left of the old one, or the new."""

import itertools

import numpy as np
import pytest

import tilewise as tw

PLACES = [np.s_[:1], np.s_[:2], np.s_[1:2], np.s_[2:], np.s_[:, :1], np.s_[:, 2:], np.s_[:2, :2]]


@pytest.mark.parametrize("written", PLACES)
def test_a_slice_beside_a_write_has_its_own_elements_alone(written):
    def function(x, y):
        whole, part = x.copy(), x.copy()
        whole[written] = 0
        part[:4] = y
        part[written] = 0
        return [array[read].sum() for array, read in itertools.product((whole, part), PLACES)]

    x, y = np.arange(20.0).reshape(5, 4), np.arange(16.0).reshape(4, 4) * 100
    np.testing.assert_array_equal(tw.kernel(function, strict=True)(x, y), function(x, y))


def test_the_first_row_is_broadcast_after_a_write_to_the_second():
    def function(x):
        copy = x.copy()
        copy[1] = 0
        return copy * copy[:1]

    x = np.arange(1.0, 11).reshape(5, 2)
    np.testing.assert_array_equal(tw.kernel(function, strict=True)(x), function(x))
