import os
import threading

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime.cpu import threads

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

X = np.linspace(-3, 3, 120, dtype=np.float32).reshape(10, 12)


@tw.kernel
def snake(x, alpha):
    return x + tw.sin(alpha * x) ** 2 / alpha


def assert_same(lazy, expected):
    assert isinstance(lazy, da.Array) and lazy.dtype == expected.dtype
    np.testing.assert_array_equal(lazy.compute(), expected, strict=True)


def test_a_call_is_lazy_and_reads_only_the_blocks_asked_for():
    read = []

    def block(number):
        read.append(number)
        return X[number]

    rows = [da.from_delayed(dask.delayed(block)(it), (12,), X.dtype) for it in range(10)]
    result = snake(da.stack(rows), 0.5)
    assert not read and result.chunks == ((1,) * 10, (12,))
    assert_same(result[3], snake(X[3], 0.5))
    assert read == [3]


@pytest.mark.parametrize(
    "alpha", [2, np.float64(0.5), X[0], X[:, :1].tolist(), X[None, ::-1], X[0, 0, ...]]
)
def test_other_arguments_broadcast_across_blocks(alpha):
    x = da.from_array(X, (4, 5))
    assert_same(snake(x, alpha), snake(X, alpha))
    lazy = da.from_array(np.asarray(alpha), 3)
    assert_same(snake(x, lazy), snake(X, np.asarray(alpha)))


def test_several_results_each_of_their_own_shape_and_dtype():
    kernel = tw.kernel(lambda x, a, n: (x * a, x > a, -a, n + 1 + a))
    results = kernel(da.from_array(X, 4), da.from_array(X[0], 5), 2)
    for lazy, expected in zip(results, kernel(X, X[0], 2), strict=True):
        assert_same(lazy, expected)


def test_unknown_sizes_and_no_dimensions():
    x = da.from_array(X.ravel(), 50)
    assert_same(tw.sqrt(x[x > 0]), np.sqrt(X[X > 0]))
    assert_same(tw.square(x.max()), np.float32(9))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        tw.add(x[x > 0], x[:60])


def test_masked_blocks_keep_their_masks():
    masked = np.ma.masked_less(X, 0)
    for result in (tw.add(da.from_array(masked, 4), X), tw.add(da.from_array(X, 4), masked)):
        assert result.compute().tolist() == (masked + X).tolist()


def test_equal_calls_share_their_tasks_and_others_do_not():
    x = da.from_array(X, 4)
    assert snake(x, 2).name == snake(x, 2).name
    others = [snake(x, 2), snake(x, 3), tw.sin(x), tw.cos(x), tw.sin(x, precision="fast")]
    assert len({it.name for it in others}) == len(others)


def test_errors_come_before_anything_is_computed():
    x = da.from_array(X, 4)
    with pytest.raises(ValueError, match="broadcast"):
        tw.add(x, X.T)
    with pytest.raises(TypeError, match="float32"):
        tw.bitwise_invert(x)
    with pytest.raises(ValueError, match="300"):
        tw.add(x.astype("uint8"), 300)
    with pytest.raises(tw.UnsupportedError, match="store"):
        tw.sin(x, out=X.copy())
    with pytest.raises(tw.TilewiseError, match="lazy"):
        tw.sin(dask.delayed(X))


def test_two_worker_processes_compute_it_and_start_no_threads(tmp_path):
    def our_threads():
        return [thread.name for thread in threading.enumerate() if thread.name == "tilewise"]

    def on_worker(kernel):
        return os.getpid(), tw.get_num_threads(), kernel(np.ones(2**22, np.float16), 1)[0]

    x = da.linspace(-9, 9, 2**23, chunks=2**21, dtype=np.float32)
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            local_directory=str(tmp_path),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        np.testing.assert_array_equal(snake(x, 0.5).compute(), snake(x.compute(), 0.5))
        answers = [
            client.submit(on_worker, snake, workers=[worker], pure=False).result()
            for worker in client.nthreads()
        ]
        assert list(client.run(our_threads).values()) == [[], []]
    assert len({os.getpid(), *(pid for pid, _, _ in answers)}) == 3
    assert {answer[1:] for answer in answers} == {(1, snake(np.float16(1), 1))}


def test_a_block_takes_one_thread_whatever_is_set(monkeypatch):
    counts, team = [], threads._team
    monkeypatch.setattr(threads, "_chosen_count", 4)
    monkeypatch.setattr(threads, "_team", lambda n, *more: counts.append(n) or team(n, *more))
    snake(da.ones(2**23, chunks=2**22), 2).compute(scheduler="threads")
    assert set(counts) == {1} and tw.get_num_threads() == 4
    snake(np.ones(2**22), 2)
    assert counts[-1] == 4
