import copy

import numpy as np
import pytest

import tilewise as tw


def _assert_as_numpy(function, *arguments, rtol=None, **options):
    """Values, dtypes and shapes, and for a kernel that updates in place its arguments too."""
    theirs, ours = copy.deepcopy(arguments), copy.deepcopy(arguments)
    with np.errstate(all="ignore"):
        wanted = function(*theirs)
    found = tw.kernel(function, strict=True, **options)(*ours)
    if not isinstance(wanted, tuple | list):
        wanted, found = [wanted], [found]
    pairs = list(zip(found, wanted, strict=True))
    if options.get("inplace"):
        pairs += zip(ours, theirs, strict=True)
    for got, expected in pairs:
        got, expected = np.asarray(got), np.asarray(expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(got, expected)
        else:
            tolerance = 16 * np.finfo(expected.dtype).eps if rtol is None else rtol
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, tolerance, tolerance * min(float(scale), 10))


@pytest.fixture
def assert_as_numpy():
    return _assert_as_numpy
