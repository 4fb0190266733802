import math

import ml_dtypes
import numpy as np
import pytest

from tilewise.verify.ulps import ulp_errors

LARGEST = float(np.finfo(np.float32).max)
INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("dtype", "result", "reference", "error"),
    [
        (np.float32, 1.5, 1.5 + 2**-25, 0.25),
        (np.float32, 1 + 2**-23, 1 - 2**-24, 3),
        (np.float32, -3 * 2**-149, -(2**-149), 2),
        (np.float32, 0.0, 2**-151, 0.25),
        (np.float32, INF, 1e39, 0),
        (np.float32, -INF, -INF, 0),
        (np.float32, INF, LARGEST + 2**103, 0.5),
        (np.float32, LARGEST, 2**128 + 2**104, 2),
        (np.float32, -NAN, NAN, 0),
        (np.float16, 1.0, 1 + 2**-12, 0.25),
        (np.float16, 2**-24, 2**-23, 1),
        (ml_dtypes.bfloat16, 2.0, 2 + 2**-6, 1),
    ],
)
def test_an_error_is_in_ulp_of_the_reference(dtype, result, reference, error):
    assert ulp_errors(np.array([result], dtype), np.array([reference], float)) == [error]


@pytest.mark.parametrize(
    ("result", "reference"),
    [
        (0.0, -0.0),
        (-0.0, 1e-60),
        (2**-149, 0.0),
        (NAN, 1.0),
        (1.0, NAN),
        (INF, NAN),
        (INF, -INF),
        (LARGEST, INF),
        (INF, LARGEST),
    ],
)
def test_a_wrong_kind_of_result_is_infinitely_wrong(result, reference):
    assert ulp_errors(np.float32([result]), np.float64([reference])) == [INF]


def test_below_a_floor_the_error_is_absolute():
    errors = ulp_errors(np.float32([-(2**-36), -1]), np.float64([0, 1]), floor=2**-12)
    assert errors.tolist() == [0.5, INF]
