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
