import numpy as np
import pytest

import tilewise as tw

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

X = np.random.default_rng(0).standard_normal((12, 50, 9)).astype("f4") * 3


@tw.kernel
def mixed(x, w, scale):
    return tw.softmax(x * scale, 1) * w, x.std((0, 1)) + w.sum(), x.argmax(), (x > 9).any(-1)


def assert_agree(lazy, wanted):
    assert [(it.shape, it.dtype) for it in lazy] == [(it.shape, it.dtype) for it in wanted]
    for found, expected in zip(da.compute(*lazy), wanted, strict=True):
        np.testing.assert_allclose(found, expected, rtol=3e-7, strict=True)


def test_an_axis_may_span_many_chunks_on_a_cluster():
    lazy = mixed(da.from_array(X, (5, (7, 1, 0, 20, 5, 5, 12), 9)), X[0, 0], 0.5)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster):
        assert_agree(lazy, mixed(X, X[0, 0], 0.5))


@pytest.mark.parametrize("name", ["sum", "logsumexp", "layer_norm", "argmin"])
def test_whole_rows_give_the_bits_of_an_array_in_memory(name):
    function, x = getattr(tw, name), X.astype("f2")
    lazy = function(da.from_array(x, (5, -1, 4)), axis=1, precision="fast")
    np.testing.assert_array_equal(
        lazy.compute(), function(x, axis=1, precision="fast"), strict=True
    )


def test_nothing_is_computed_or_gathered_ahead():
    def fail(block):
        raise AssertionError

    huge = da.zeros((10**6, 10**6), chunks=10**5, dtype="f4").map_blocks(fail, meta=X[:0, :0, 0])
    assert tw.softmax(huge).chunks == huge.chunks and tw.argmax(huge).shape == ()


def test_partial_sums_stay_wide():
    x = da.from_array(np.array([1e8, 1, 1, 1, -1e8], "f4"), 1)
    assert tw.sum(x).compute() == 3


def test_axes_that_move_or_are_empty():
    square = X[:9, 0]
    shifted = tw.kernel(lambda x: x - x.max(1))
    np.testing.assert_array_equal(shifted(da.from_array(square, 4)).compute(), shifted(square))
    assert tw.prod(da.zeros((3, 0), chunks=2), 1).compute().tolist() == [1, 1, 1]


def test_errors_come_at_the_call():
    x = da.from_array(X, 5)
    with pytest.raises(np.exceptions.AxisError, match="mean"):
        tw.mean(x, 3)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        tw.sum(x[x > 0])
    with pytest.raises(tw.UnsupportedError, match=r"^sum works along an axis"):
        tw.sum(da.ma.masked_less(x, 0))
