"""One schedule serves a class of layouts, and no call outside it."""

import tracemalloc

import numpy as np
import pytest

import tilewise as tw
from tests.fake_gpu import gpu, to_gpu  # noqa: F401
from tests.schedule.programs import as_graph, differences_at_other_sizes, differences_in_place
from tilewise.runtime import cache
from tilewise.schedule import pipeline


@pytest.fixture
def schedules(monkeypatch):
    made, lower_for = [], pipeline.lower_for
    monkeypatch.setattr(pipeline, "lower_for", lambda *given: made.append(0) or lower_for(*given))
    return made


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_is_right_at_other_sizes(seed):
    shape = [(8, 10, 12), (6, 30, 40), (12, 12, 12), (9, 70, 150)][seed % 4]
    assert list(differences_at_other_sizes(seed, shape, 20)) == []


@pytest.mark.parametrize("seed", range(12))
def test_out_may_overlap_the_arguments_in_any_way(seed):
    assert list(differences_in_place(seed, [6, 30, 150, 9, 200][seed % 5], 15)) == []


def rotary(x, turns):
    half = x.shape[-1] // 2
    return np.concatenate([-x[..., half:], x[..., :half]], -1) * turns[: len(x)] + x


def norm(x, turns):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * turns[0]


@pytest.mark.parametrize("function", [rotary, norm])
@pytest.mark.parametrize("varying", [0, 1])
def test_new_sizes_are_not_scheduled(function, varying, schedules):
    rng, kernel = np.random.default_rng(0), as_graph(function)
    for size in range(300, 500, 2):
        shape = (size, 256) if varying == 0 else (150, 2 * size)
        x, turns = rng.random(shape), rng.random((600, shape[1]))
        np.testing.assert_allclose(kernel(x, turns), function(x, turns), atol=1e-12)
    assert len(schedules) <= 2


@pytest.mark.usefixtures("gpu")
def test_nor_are_they_on_a_gpu(schedules):
    kernel = as_graph(lambda x: x[1:] - x.max(1, keepdims=True)[:-1])
    for rows in range(21, 30):
        x = np.random.default_rng(rows).random((rows, 20), np.float32)
        np.testing.assert_array_equal(kernel(to_gpu(x)).host, x[1:] - x.max(1, keepdims=True)[:-1])
    assert len(schedules) == 1


def test_an_error_at_another_size_is_still_raised():
    kernel = as_graph(lambda x, y: x[7] + x[1:] * y)
    kernel(np.ones(10), np.ones(9))
    with pytest.raises(ValueError, match=r"\(11,\), \(9,\)"):
        kernel(np.ones(12), np.ones(9))
    with pytest.raises(IndexError, match="7"):
        kernel(np.ones(7), np.ones(6))


def test_the_cache_drops_its_oldest_entries_alone(schedules, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 12)
    kernel, arrays = as_graph(lambda x: x + 1), [np.ones((2,) * rank) for rank in range(1, 15)]
    for x in (*arrays, *arrays[2:]):
        kernel(x)
    assert len(schedules) == len(arrays)
    kernel(arrays[0])
    assert len(schedules) == len(arrays) + 1


def test_an_update_takes_no_memory():
    @tw.kernel
    def with_edges(a):
        a[0], a[-1] = np.sin(a[1]), 2 * a[-2]

    grid = np.ones((2000, 2000))
    for kernel in (with_edges, as_graph(with_edges.__wrapped__)):
        for _ in range(5):
            kernel(grid)
        tracemalloc.start()
        kernel(grid)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 100_000
    assert grid[[0, 1, -1], 5].tolist() == [tw.sin(1.0), 1, 2]


@pytest.mark.parametrize("shape", [(5001, 12), (4951, 6), (6000, 6, 6), (9000, 5), (12, 5001)])
def test_results_in_mixed_orders_stay_within_their_memory(shape):
    def function(x, y):
        return np.roll(y, 1, 0), x + 1

    rng, kernel = np.random.default_rng(0), as_graph(function)
    for orders in ("CCF", "FCC", "CFF"):
        memories = rng.random((len(orders), np.prod(shape) + 64), np.float32)
        wanted = memories.copy()
        ours, theirs = (
            [
                row[32:-32].reshape(shape, order=order)
                for row, order in zip(rows, orders, strict=True)
            ]
            for rows in (memories, wanted)
        )
        theirs[0][...], theirs[2][...] = function(*theirs[:2])
        kernel(*ours[:2], out=(ours[0], ours[2]))
        np.testing.assert_array_equal(memories, wanted)


def test_a_temporary_too_large_to_count_is_a_memory_error():
    kernel = as_graph(lambda x, y: np.concatenate([x[:, None] * y, x[:, None] + y], 1).ravel()[:9])
    kernel(np.broadcast_to(1.0, 3000), np.broadcast_to(1.0, 2000))
    with pytest.raises(MemoryError):
        kernel(np.broadcast_to(1.0, 2**31), np.broadcast_to(1.0, 2**29))


def test_a_huge_shift_is_right_at_every_size():
    kernel = as_graph(lambda x: np.roll(x, 2**62 + 3, 0) + 1)
    for size in range(1, 10):
        x = np.arange(2.0 * size).reshape(size, 2)
        np.testing.assert_array_equal(kernel(x), np.roll(x, 2**62 + 3, 0) + 1)
