"""Plans with reductions, slices and joins, against NumPy in float64."""

import dataclasses
import math
import time

import numpy as np
import pytest
import scipy.special

import tilewise as tw
from examples.tile_kernels import CASES, softmax
from tests.schedule.on_chip.along_axes import PLAIN, TURNED, assert_close, in_float64
from tests.schedule.on_chip.cases import dummy, random_array
from tilewise.schedule.on_chip import simulator
from tilewise.schedule.on_chip.tile_choice import DoesNotFitError


def elements_copied_in(plan, arguments, monkeypatch):
    """Of the first argument, in a run."""
    counts, load = [], simulator._Core._load

    def counting(core, node):
        load(core, node)
        counts.append(core._tile(node).size * (node.attribute.tensor == 0))

    monkeypatch.setattr(simulator._Core, "_load", counting)
    plan.run(*arguments)
    return sum(counts)


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_that_people_write(name, monkeypatch):
    function, make_arguments = CASES[name]
    arguments = make_arguments()
    plan = tw.kernel(function).plan(*arguments, target="ascend-a2")
    assert plan.peak_bytes <= plan.memory_bytes
    assert_close(plan.run(*arguments), in_float64(function, arguments))
    reads = {"softmax_long": 3, "cross_entropy_long": 2}.get(name, 1)
    assert elements_copied_in(plan, arguments, monkeypatch) == reads * arguments[0].size
    assert plan.cores == 48 or reads == 1


@pytest.mark.parametrize("name", ["norm, then halves", "norm, then pairs"])
def test_a_norm_and_a_rotary_embedding_read_a_row_once(name, monkeypatch):
    arguments = random_array((9, 4, 128)), random_array((9, 4, 128), seed=1)
    plan = tw.kernel(PLAIN[name]).plan(*arguments, target="ascend-a2")
    assert elements_copied_in(plan, arguments, monkeypatch) == arguments[0].size


@pytest.mark.parametrize("name", CASES)
def test_planning_takes_under_a_second_at_any_size(name):
    function, make_arguments = CASES[name]
    small = make_arguments(rows=3)
    arguments = [
        dummy((10_000, *own.shape[1:]), own.dtype) if len(own) == 3 else own for own in small
    ]
    tw.kernel(function).plan(*small, target="ascend-a2")  # This imports the planner.
    start = time.process_time()
    str(tw.kernel(function).plan(*arguments, target="ascend-a2"))
    assert time.process_time() - start < 1


@pytest.mark.parametrize("name", PLAIN | TURNED)
def test_any_tile_and_any_memory_give_numpy_s_results(name, one_core):
    function = (PLAIN | TURNED)[name]
    for shape, options in [
        ((7, 22), {"target": "ascend-a2"}),
        ((7, 22), {"target": one_core, "memory": 900}),
        ((5, 300), {"target": "ascend-a2", "memory": 2000, "memory_level": 1}),
        ((4, 2, 3, 2, 10), {"target": "ascend-a5"}),
    ]:
        arguments = random_array(shape), random_array(shape, seed=1)
        plan = tw.kernel(function).plan(*arguments, **options)
        assert plan.peak_bytes <= plan.memory_bytes
        assert_close(plan.run(*arguments), in_float64(function, arguments))


def centred(x):
    return x - x.mean(-1, keepdims=True)


OWN_OPS = {
    tw.softmax: lambda x: scipy.special.softmax(x, -1),
    tw.log_softmax: lambda x: scipy.special.log_softmax(x, -1),
    lambda x: tw.logsumexp(x, axis=-1): lambda x: scipy.special.logsumexp(x, -1),
    lambda x: tw.layer_norm(x, eps=1e-5): lambda x: centred(x) / np.sqrt(x.var(-1)[:, None] + 1e-5),
    lambda x: tw.rms_norm(x, eps=1e-5): lambda x: x / np.sqrt((x * x).mean(-1)[:, None] + 1e-5),
    lambda x: tw.var(x, axis=-1): lambda x: x.var(-1),
    lambda x: tw.mean(x * x, axis=-1): lambda x: (x * x).mean(-1),
}


@pytest.mark.parametrize(("function", "reference"), OWN_OPS.items())
@pytest.mark.parametrize(("length", "mean"), [(128, 0), (128, 1000), (150_000, 0)])
def test_the_error_of_ops_without_float64(function, reference, length, mean):
    x = random_array((2, length)) + np.float32(mean)
    plan = tw.kernel(function).plan(x, target="ascend-a2")
    expected = reference(x.astype(float))
    assert "float64" not in str(plan)
    assert np.abs(plan.run(x) - expected).max() <= 5e-7 * np.abs(expected).max()


@pytest.mark.parametrize("tile", [None, (2, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@np.errstate(all="ignore")
def test_special_values_pass_through_reductions(tile, dtype):
    x = np.ones((5, 7), dtype)
    x[0, 4], x[1, 6], x[2], x[3, :2] = math.nan, math.inf, -math.inf, (math.inf, -math.inf)

    def function(x):
        return (
            x.max(-1),
            x.min(-1),
            x.argmax(-1),
            x.sum(-1),
            tw.logsumexp(x, axis=-1),
            tw.softmax(x),
        )

    results = tw.kernel(function).plan(x, target="ascend-a2", tile=tile).run(x)
    for actual, expected in zip(results, function(x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("tile", [(2, 13), (8, 64), (3, 5)])
def test_padding_never_reaches_a_sum(tile, level, one_core):
    x = np.ones((5, 13), np.float32)  # The simulator fills all that is no element with NaN.
    kernel = tw.kernel(lambda x: (np.exp(x - 1).sum(-1), (x + 1).sum(0)))
    rows, columns = kernel.plan(x, target=one_core, tile=tile, memory_level=level).run(x)
    assert (rows.tolist(), columns.tolist()) == ([13] * 5, [10] * 13)


def test_an_accumulator_that_shares_its_buffer_gives_wrong_numbers(one_core):
    x = np.ones((4, 40), np.float32)
    plan = tw.kernel(lambda x: (x * 2).sum(-1)).plan(x, target=one_core, tile=(2, 8))
    assert plan.run(x).tolist() == [80] * 4
    first, *others = plan._passes
    nodes = {node.op: node for node in first.buffers}
    offsets = first.buffers[nodes["multiply"]].offsets
    moved = {nodes["accumulate"]: first.buffers[nodes["accumulate"]]._replace(offsets=offsets)}
    plan._passes = [dataclasses.replace(first, buffers=first.buffers | moved), *others]
    assert (plan.run(x) != 80).all()


def test_a_whole_row_comes_before_double_buffering():
    plan = tw.kernel(softmax).plan(dummy((96, 16_000)), target="ascend-a2")
    assert (plan.tile_shape, plan.memory_level, plan.tile_count) == ((1, 16_000), 0, 96)


def test_a_tile_that_does_not_fit_says_what_does():
    kernel, x = tw.kernel(softmax), dummy((512, 4096))
    with pytest.raises(DoesNotFitError, match="workspace of sum, max") as caught:
        kernel.plan(x, target="ascend-a2", tile=(64, 4096))
    tile = caught.value.largest_tile
    assert tile[1] == 4096
    assert kernel.plan(x, target="ascend-a2", tile=tile).tile_shape == tile
    with pytest.raises(DoesNotFitError, match="Give a tile that cuts them"):
        kernel.plan(dummy((4, 150_000)), target="ascend-a2", tile=(1, 150_000))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1, 1), (3, 1)])
def test_rows_of_one_element_or_none(shape):
    x = random_array(shape)
    plan = tw.kernel(lambda x: x.sum(-1)).plan(x, target="ascend-a2")
    assert "Tile program" in str(plan)
    np.testing.assert_array_equal(plan.run(x), x.sum(-1))


REFUSED = {
    "indexing takes elements by index": lambda x, labels: x[labels],
    "take_along_axis takes": lambda x, labels: np.take_along_axis(x, labels[:, None], 1),
    "cumsum is a scan": lambda x, labels: np.cumsum(x * 2, -1),
    "sum works along an axis, and ascend-a2 has no sum of int64": lambda x, labels: labels.sum(),
}


@pytest.mark.parametrize("words", REFUSED)
@pytest.mark.parametrize("method", ["plan", "source"])
def test_a_refusal_names_the_op_and_the_line(words, method):
    function = REFUSED[words]
    place = rf"test_along_axes.py, line {function.__code__.co_firstlineno}\)"
    with pytest.raises(tw.UnsupportedError, match=rf"^{words}.*\n.*{place}"):
        getattr(tw.kernel(function), method)(dummy((5, 4)), dummy(5, "int32"), target="ascend-a2")
