"""Units, nulls and masks are never stripped."""

import dask.array as da
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import tilewise as tw

KM = pint.UnitRegistry().km
DISTANCES = np.ones(2) * KM


class MaskedOnReading:
    """As a variable of a netCDF file is."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.array([1.0, 2.0], mask=[0, 1])


MEANINGFUL = {
    "pint scalar": (1.0 * KM, "unit"),
    "pint array": (DISTANCES, "unit"),
    "pint in a list": ([[DISTANCES]], "unit"),
    "pint in xarray": (xr.DataArray(DISTANCES), "unit"),
    "pandas Int64": (pd.Series([2**53 + 1, None], dtype="Int64"), "missing"),
    "pandas array": (pd.array([1.5, None]), "missing"),
    "pandas index": (pd.Index([1, None], dtype="Int64"), "missing"),
    "pandas category": (pd.Series([1, None], dtype="category"), "missing"),
    "pandas frame": (pd.DataFrame({"a": [1, 2], "b": pd.array([1, None])}), "missing"),
    "pandas mixed": (pd.DataFrame({"a": [2**53 + 1, 1], "b": [0.5, 1]}), "can't hold"),
    "polars": (pl.Series([1, None]), "missing"),
    "polars frame": (pl.DataFrame({"a": [1.0, None]}), "missing"),
    "arrow": (pa.array([1, None]), "missing"),
    "arrow chunks": (pa.chunked_array([[1], [None]]), "missing"),
    "arrow table": (pa.table({"a": [1.0, None]}), "missing"),
    "masked on reading": (MaskedOnReading(), "mask"),
}


@pytest.mark.parametrize(("value", "word"), MEANINGFUL.values(), ids=MEANINGFUL)
def test_what_an_array_cannot_hold_is_refused(value, word):
    for other in (1, da.ones(1)):
        with pytest.raises(tw.TilewiseError, match=word):
            tw.subtract(value, other)


def test_labels_do_not_let_units_through():
    with pytest.raises(tw.TilewiseError, match="unit"):
        tw.kernel(tw.negative, labels=True)(xr.DataArray(DISTANCES))


@pytest.mark.parametrize(
    "value",
    [
        pd.Series([1.0, np.nan]),
        pd.Series([1.0, np.nan], dtype="Sparse[float]"),
        pd.DataFrame({"unit": [1], "units": [np.nan]}),
        pl.Series([1.0, np.nan]),
        pa.array([1.0, np.nan]),
        xr.DataArray([1.0, np.nan], attrs={"units": "K"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_nan_and_metadata_are_no_reason_to_refuse(value):
    np.testing.assert_array_equal(tw.negative(value).ravel(), [-1, np.nan])
