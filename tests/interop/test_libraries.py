"""In a kernel, other libraries' arrays keep their own meaning."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tilewise as tw

pytestmark = pytest.mark.filterwarnings(
    "ignore:Nothing of", "ignore::RuntimeWarning", "ignore::PendingDeprecationWarning"
)

FRAME = pd.DataFrame({"a": [1.0, 3], "b": [10.0, 30]})
SERIES = pd.Series([1.0, np.nan, 4], [2, 1, 0], name="s")
COUNTS = pd.Series([1, 2, 3])
SQUARE = xr.DataArray([[1.0, 2], [3, 4]], dims=["x", "y"], name="t")
MASKED = np.ma.array([1.0, -2, 3], mask=[0, 0, 1])


def subtracted(s):
    s -= 1
    return s


def assert_identical(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, pd.Series):
        pd.testing.assert_series_equal(found, wanted)
    elif isinstance(wanted, pd.DataFrame):
        pd.testing.assert_frame_equal(found, wanted)
    elif isinstance(wanted, xr.DataArray):
        xr.testing.assert_identical(found, wanted)
    else:
        assert np.asarray(found).dtype == np.asarray(wanted).dtype
        np.testing.assert_array_equal(np.ma.getmaskarray(found), np.ma.getmaskarray(wanted))
        np.testing.assert_allclose(np.ma.filled(found, 0), np.ma.filled(wanted, 0))


@pytest.mark.parametrize(
    "case",
    [
        (lambda d: d - d.mean(), FRAME),
        (lambda d: d["a"] * d.b, FRAME),
        (lambda s: s - s.mean(), SERIES),
        (lambda s: s.std(), SERIES),
        (lambda s: s[0] * s, SERIES),
        (lambda s: np.sum(s), SERIES),
        (lambda s: np.where(s > 1, s, 0), SERIES),
        (lambda s: s.astype("f4") * np.float64(2), SERIES),
        (lambda s, k: s * k, SERIES.astype("f4"), np.float64(2)),
        (subtracted, SERIES),
        (lambda s: s // 0, COUNTS),
        (lambda s: s / 2 + s % 0, COUNTS),
        (lambda a, b: (a > 0) * 1.0 + b, COUNTS[:2], COUNTS),
        (lambda s: s / 0 * 0, COUNTS.astype("Int64")),
        (lambda a: a + a.T, SQUARE),
        (lambda a: a - a.mean("x"), SQUARE),
        (lambda a, b: a * b, np.matrix([[1, 2], [3, 4]]), np.matrix([[1, 2], [3, 4]])),
        (lambda a: a / 0, MASKED),
        (lambda a: np.log(a) + 1, MASKED),
        (lambda a: a - a.mean(), MASKED),
        (lambda a: a * 2, MASKED.astype("f4")),
    ],
)
def test_results_are_the_librarys(case):
    function, *arguments = case
    kernel = tw.kernel(function)
    for _ in range(3):
        ours, theirs = ([value.copy() for value in arguments] for _ in range(2))
        assert_identical(kernel(*ours), function(*theirs))
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)


@pytest.mark.parametrize(
    "array", [SERIES, FRAME, SQUARE, MASKED], ids=lambda array: type(array).__name__
)
def test_elementwise_math_is_still_fused(array):
    def function(a, b):
        return np.sin(a) * b - 2

    kernel = tw.kernel(function)
    assert "Fused" in kernel.explain(array, array)
    found, wanted = kernel(array, array), function(array, array)
    assert type(found) is type(wanted)
    np.testing.assert_allclose(
        np.ma.filled(np.asanyarray(found), 0), np.ma.filled(np.asanyarray(wanted), 0)
    )


def test_a_strict_kernel_refuses_where_a_missing_label_would_be_hidden():
    with pytest.raises(tw.UnsupportedError, match="lacks labels"):
        tw.kernel(lambda a, b: (a > 0) * 1.0 + b, strict=True)(COUNTS[:2], COUNTS)


def test_without_labels_they_are_numpy_arrays():
    found = tw.kernel(lambda d: d - d.mean(), labels=False)(FRAME)
    assert found.tolist() == [[-10, -1], [-8, 19]]


def test_dask_arrays_are_strict_and_see_changed_settings():
    x, gain = da.ones(4, chunks=2), 2
    kernel = tw.kernel(lambda x: {"y": x * gain})
    for gain in (2, 3):
        assert kernel(x)["y"].compute().tolist() == [gain] * 4
    with pytest.raises(tw.UnsupportedError, match="cumsum"):
        tw.kernel(lambda x: np.cumsum(x))(x)
