import math
import pickle
import warnings

import numpy as np
import pytest
import scipy.special
from ml_dtypes import bfloat16

import tilewise as tw

REDUCTIONS = ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all")
DTYPES = ("bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64")


def sample(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "biu":
        return rng.integers(-3 * (np.dtype(dtype).kind == "i"), 4, shape).astype(dtype)
    return (rng.uniform(0.8, 1.2, shape) * rng.choice([-1, 1], shape)).astype(dtype)


def assert_as_numpy(name, x, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = getattr(np, name)(x, **options)
        wanted = getattr(np, name)(x.astype("f8") if x.dtype.kind == "f" else x, **options)
    found = getattr(tw, name)(x, **options)
    assert (type(found), found.dtype, found.shape) == (type(model), model.dtype, model.shape)
    if found.dtype.kind == "f":
        tolerance = np.finfo(found.dtype).eps * (8 if found.dtype == "f8" else 1)
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=1e-14)
    else:
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction_gives_numpys_values_and_dtypes(dtype):
    x = sample((5, 37), dtype)
    for name in REDUCTIONS:
        assert_as_numpy(name, x, axis=1)


@pytest.mark.parametrize("axis", [None, 0, -2, 2, (0, 2), (-1, 1), (), (0, 1, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_any_axes(axis, keepdims):
    for name in ("sum", "max", "var"):
        assert_as_numpy(name, sample((19, 3, 41), "f4"), axis=axis, keepdims=keepdims)


def test_the_place_of_an_extreme_over_several_axes_is_row_major():
    x = sample((300, 4, 9), "int32")
    assert tw.argmax(x.T) == np.argmax(x.T)
    np.testing.assert_array_equal(tw.argmin(x, (1, 2)), x.reshape(300, -1).argmin(1))


def test_nan_infinity_and_zeros():
    nan, inf = math.nan, math.inf
    x = np.array(
        [[1, nan, 2, -nan], [-nan, 5, 1, 0], [inf, -inf, 1, 2], [-inf] * 4, [inf] * 4], "f4"
    )
    for name in REDUCTIONS:
        assert_as_numpy(name, x, axis=1)
    zeros = np.array([[0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0]], "f4")
    assert np.signbit(tw.max(zeros, 1)).tolist() == [False, False, True]
    assert np.signbit(tw.min(zeros, 1)).all()
    assert not np.signbit(tw.sum(zeros, 1)).any() and not np.signbit(tw.sum(zeros[2, :1]))
    assert tw.argmax(zeros, 1).tolist() == [0, 0, 0]


def test_empty_axes():
    for name in ("sum", "prod", "mean", "var", "any", "all"):
        assert_as_numpy(name, np.zeros((2, 0), "f4"), axis=1)
        assert_as_numpy(name, np.zeros((0, 2), "f4"), axis=1)
    assert_as_numpy("max", np.zeros((0, 2), "f4"), axis=1)
    assert tw.logsumexp(np.zeros((2, 0), "f4"), 1).tolist() == [-math.inf] * 2
    for name in ("max", "min", "argmax", "argmin", "softmax", "log_softmax"):
        with pytest.raises(ValueError, match=f"^{name} of a zero-size axis"):
            getattr(tw, name)(np.zeros((2, 0)), 1)


def test_scalars_and_lists():
    assert tw.sum(2.5) == 2.5 and tw.sum(np.array(3), axis=0) == 3
    assert tw.mean([[1, 2], [3, 5]], axis=np.int64(0)).tolist() == [2, 3.5]


def test_ddof():
    for ddof in (1, 0.5, 4, 9):
        assert_as_numpy("std", sample((3, 4), "f4"), axis=1, ddof=ddof)


def test_the_float32_sum_of_many_ones_is_exact():
    ones = np.broadcast_to(np.float32(1), 2**26)
    assert tw.sum(ones) == tw.sum(ones, precision="fast") == 2**26


def test_sums_keep_their_bounds():
    x = np.random.default_rng(0).uniform(0, 1, 300_001)
    for dtype, precision, roundings in (("f4", "high", 1), ("f4", "fast", 30), ("f8", "high", 30)):
        values = x.astype(dtype)
        exact = math.fsum(values.tolist())
        error = abs(float(tw.sum(values, precision=precision)) - exact)
        assert error <= roundings * exact * np.finfo(dtype).eps / 2
    assert tw.sum(np.full(1000, 1.5, bfloat16)) == bfloat16(1500)


@pytest.mark.parametrize("precision", ["high", "fast"])
def test_moments_neither_overflow_nor_cancel(precision):
    x = np.array([[3e38, -3e38, 1e38], [2**24, 2**24 + 2, 2**24 + 2], [1e-30, 2e-30, 4e-30]], "f4")
    np.testing.assert_allclose(tw.std(x, 1, precision=precision), x.astype("f8").std(1), rtol=1e-7)


@pytest.mark.parametrize(
    ("axis", "error"),
    [
        (2, np.exceptions.AxisError),
        (-3, np.exceptions.AxisError),
        ((0, -2), ValueError),
        (1.0, TypeError),
        (True, TypeError),
        ("0", TypeError),
    ],
)
def test_a_bad_axis_gets_numpys_error_with_the_ops_name(axis, error):
    for name in ("mean", "softmax", "rms_norm"):
        with pytest.raises(error, match=name) as caught:
            getattr(tw, name)(np.ones((2, 3)), axis=axis)
        assert isinstance(caught.value, tw.TilewiseError)


def test_exact_is_refused_where_a_result_is_rounded_often():
    x = np.ones(3, "f4")
    with pytest.raises(tw.UnsupportedError, match="sum has no"):
        tw.sum(x, precision="exact")
    assert tw.max(x, precision="exact") == 1 and tw.sum([1, 2], precision="exact") == 3
    assert tw.kernel(lambda x: tw.sum(x, precision="high"), precision="exact")(x) == 3


def test_star_import_leaves_pythons_builtins():
    names = {}
    exec("from tilewise import *", names)
    assert {"softmax", "mean"} <= names.keys()
    assert not {"sum", "max", "min", "any", "all"} & names.keys()
    assert pickle.loads(pickle.dumps(tw.sum)) is tw.sum


def test_logsumexp_of_integers_is_float64():
    x = np.arange(5, dtype="i1")
    assert tw.logsumexp(x) == pytest.approx(scipy.special.logsumexp(x), rel=1e-15)
