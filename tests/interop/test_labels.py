"""pandas and xarray arguments, against those libraries' own arithmetic."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tilewise as tw

SERIES = pd.Series([3.0, 2.0, 1.0], list("cba"), name="level")
FRAME = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0], "c": [5.0, 6.0]}, [10, 20])
SQUARE = xr.DataArray([[0.0, 1.0], [2.0, 3.0]], {"x": [1, 2], "y": [1, 2]}, ("x", "y"), name="t")


def difference(a, b):
    return a - b


def mixed(a, b, c):
    return a * 2 - b + c, b + 1


plain, aligned = tw.kernel(difference, labels=False), tw.kernel(difference)
# It is a graph, and so can't leave the work to the library.
fused = pickle.loads(pickle.dumps(aligned))
pytestmark = pytest.mark.filterwarnings("ignore:Nothing of")


def assert_identical(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, pd.Series):
        pd.testing.assert_series_equal(ours, theirs, check_exact=True)
    elif isinstance(theirs, pd.DataFrame):
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)
    else:
        xr.testing.assert_identical(ours, theirs)


DISAGREEING = {
    "sorted": (SERIES, SERIES.sort_index()),
    "other labels": (SERIES, SERIES.rename({"a": "z"})),
    "one label": (SERIES, SERIES[:1]),
    "repeated labels": (SERIES.set_axis(list("aab")), SERIES.set_axis(list("baa"))),
    "columns": (FRAME, FRAME[["c", "a", "b"]]),
    "rows": (FRAME, FRAME[::-1]),
    "frame and series": (FRAME, SERIES),
    "series and frame": (SERIES, FRAME),
    "transposed": (SQUARE, SQUARE.T),
    "coordinates": (SQUARE, SQUARE.isel(x=[1, 0])),
    "shifted": (SQUARE, SQUARE.assign_coords(y=[2, 3])),
    "leading dimension": (SQUARE, SQUARE.isel(y=0, drop=True)),
    "variables": (SQUARE.variable, SQUARE.variable.T),
}


@pytest.mark.parametrize("pair", DISAGREEING.values(), ids=DISAGREEING)
def test_labels_that_disagree_are_aligned_or_else_refused(pair):
    assert_identical(aligned(*pair), difference(*pair))
    assert_identical(fused(*pair), difference(*pair))
    for function in (plain, tw.subtract, lambda a, b: plain(a, b=b), lambda *ab: tw.sin(list(ab))):
        with pytest.raises(ValueError, match="labels=True"):
            function(*pair)


@pytest.mark.parametrize(
    "pair",
    [
        (SERIES, SERIES * 2),
        (SERIES, np.ones(3)),
        (2, SERIES),
        (FRAME, SERIES.sort_index()),
        (FRAME, np.ones((2, 1))),
        (SQUARE, SQUARE.isel(x=0, drop=True)),
        (SQUARE, np.float32(2)),
    ],
)
def test_labels_that_agree_give_an_array_if_labels_are_off(pair):
    result = plain(*pair)
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, difference(*pair).values)
    assert_identical(aligned(*pair), difference(*pair))


def test_labels_are_checked_beside_other_frameworks_arrays():
    with pytest.raises(ValueError, match="labels=True"):
        tw.fma(SERIES, SERIES.sort_index(), da.ones(3))


@pytest.mark.parametrize(
    "arguments",
    [
        (SERIES, SERIES[:2], pd.Series([1, 2], ["a", "q"])),
        (FRAME, SERIES, FRAME.rename(index={10: 30})),
        (FRAME.astype({"a": "int64", "b": "float32"}), FRAME.astype("float32"), 1),
        (FRAME.astype("Int64"), FRAME[["b", "a", "c"]].astype("Int64")[:1], 1),
        (SQUARE, SQUARE.isel(y=0, drop=True), SQUARE.T.rename(y="z")),
        (xr.Dataset({"u": SQUARE, "v": SQUARE.astype("float32")[0]}), SQUARE.T, 1),
    ],
)
def test_each_of_several_results_is_what_the_library_computes(arguments):
    kernel = pickle.loads(pickle.dumps(tw.kernel(mixed, labels=True)))
    for ours, theirs in zip(kernel(*arguments), mixed(*arguments), strict=True):
        assert_identical(ours, theirs)


def test_xarray_stays_lazy_and_follows_its_own_options():
    def explode(block):
        raise AssertionError("computed")

    lazy = SQUARE.chunk(1)
    result = aligned(lazy.copy(data=lazy.data.map_blocks(explode, meta=lazy.data._meta)), SQUARE.T)
    assert isinstance(result.data, da.Array)
    assert_identical(aligned(lazy, lazy.T).compute(), SQUARE - SQUARE.T)
    with pytest.raises(TypeError, match="labels=True"):
        plain(lazy, 1)
    shifted = SQUARE.assign_coords(y=[2, 3]).assign_attrs(source="model")
    with xr.set_options(arithmetic_join="outer"):
        assert_identical(aligned(SQUARE, shifted), SQUARE - shifted)
    with xr.set_options(arithmetic_join="exact"), pytest.raises(tw.TilewiseError, match="exact"):
        fused(SQUARE, shifted)


def test_nullable_integers_keep_their_nulls_and_every_digit():
    column = pd.Series([2**53 + 1, None], dtype="Int64")
    assert_identical(aligned(column, 0), column)
    assert_identical(fused(column, 0), column)
    assert fused(column.astype("int64[pyarrow]"), 0).tolist() == [2**53 + 1, pd.NA]
    assert plain(column[:1], 0).tolist() == [2**53 + 1]


def test_unlabelled_arguments_give_plain_results():
    assert aligned(np.ones(2), [1, 0]).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda: fused(SERIES, SQUARE), "mixes pandas and xarray"),
        (lambda: fused(SERIES, np.ones((2, 3))), "no labels"),
        (lambda: fused(SERIES, 1, out=np.ones(3)), "out="),
        (lambda: fused(pd.Series(["a"]), 1), "as numbers"),
        (lambda: plain(SQUARE.to_dataset(), 1), "labels=True"),
        (lambda: tw.kernel(difference, labels="yes"), "True or False"),
    ],
)
def test_what_cannot_be_aligned_is_named(call, word):
    with pytest.raises(tw.TilewiseError, match=word):
        call()
