"""Indexing, reshaping, joining and assigning inside kernels."""

import itertools
import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest

import tilewise as tw
from benchmarks.jobs import JOBS
from tests.numpy_programs import GATHERS, SCANS, random_program
from tilewise.codegen.llvm import codegen

X = np.arange(24.0).reshape(4, 6)


def assert_same(program, found, arrays):
    for got, wanted in zip(found, program(*arrays), strict=True):
        np.testing.assert_array_equal(np.asarray(got), wanted, program.source, strict=True)


@pytest.mark.parametrize("seed", range(30))
def test_random_programs(seed):
    program, arrays = random_program(seed)
    kernel = tw.kernel(program, strict=True)
    assert_same(program, kernel(*arrays), arrays)
    assert_same(program, kernel(*map(np.asfortranarray, arrays)), arrays)


@pytest.mark.parametrize("seed", range(1030, 1090))
def test_random_programs_of_any_function_and_dtype(seed):
    program, arrays = random_program(seed, steps=6, mixed=True)
    assert_same(program, tw.kernel(program, strict=True)(*arrays), arrays)


@pytest.mark.parametrize("seed", range(100, 106))
def test_random_programs_on_many_tiles(seed):
    program, arrays = random_program(seed, (12, 90, 130), most=10**6)
    assert_same(program, tw.kernel(program, strict=True)(*arrays), arrays)


@pytest.mark.parametrize("seed", range(200, 210))
def test_random_programs_pickled_and_on_dask_arrays(seed):
    da = pytest.importorskip("dask.array")
    program, arrays = random_program(seed, without=SCANS + GATHERS)
    kernel = tw.kernel(program, strict=True)
    assert_same(program, kernel(*(da.from_array(it, 3) for it in arrays)), arrays)
    program, arrays = random_program(seed)
    kernel = tw.kernel(program, strict=True)
    kernel(*arrays)
    assert_same(program, pickle.loads(pickle.dumps(kernel))(*arrays), arrays)


@pytest.mark.parametrize("seed", range(300, 312))
def test_random_programs_under_autograd_and_vmap(seed):
    torch = pytest.importorskip("torch")
    program, arrays = random_program(seed, (3, 2, 4), steps=4)
    kernel = tw.kernel(program, strict=True)
    # Off the whole numbers, so that no two values tie.
    noise = np.random.default_rng(seed)
    tensors = [torch.tensor(it + noise.random(it.shape), requires_grad=True) for it in arrays]
    assert torch.autograd.gradcheck(kernel, tensors, fast_mode=True, check_forward_ad=True)
    batches = [torch.tensor(np.stack([-it, it])) for it in arrays]
    assert_same(program, [it[1] for it in torch.vmap(kernel)(*batches)], arrays)


@pytest.mark.parametrize("steps", itertools.product((1, 2, 3), repeat=3))
def test_a_reduction_over_an_array_with_a_strided_part_assigned(steps, assert_as_numpy):
    def function(x, start, axis):
        y = x.copy()
        y[:: steps[0], :: steps[1], : 2 : steps[2]] = 1000
        return y[:, :, start:8].sum(axis)

    for start, axis in itertools.product((0, 4), range(3)):
        assert_as_numpy(
            partial(function, start=start, axis=axis), np.arange(240.0).reshape(4, 6, 10)
        )


def test_one_element_is_repeated_along_its_only_possible_axis(assert_as_numpy):
    assert_as_numpy(lambda x: (np.repeat(x[1, 2], 2, 0), np.repeat(x[0, 0], 3, -1)), X)


def test_an_empty_dask_array_is_padded():
    da = pytest.importorskip("dask.array")
    found = tw.kernel(lambda x: np.pad(x[2:1], 1, constant_values=7))(da.from_array(X, 3))
    np.testing.assert_array_equal(found, np.full((2, 8), 7.0))


def test_an_empty_view_has_a_gradient_of_zeros():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    tw.kernel(lambda x: np.repeat(x[2:1], 2, 1))(x).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_views_see_updates_as_in_numpy(assert_as_numpy):
    def function(x):
        y = x * 2
        row, turned = y[1], y.T
        y[:, ::2] += 1
        row *= 3
        turned[0, 1:] = x[1:, 5]
        y[y > 40] = -x[y > 40]
        return y, row + 0, turned[2]

    assert_as_numpy(function, X)


def test_parts_of_arguments_are_updated_in_place(assert_as_numpy):
    def step(u, rate):
        u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])
        u[0] = u[-1] = 0
        return u.sum()

    assert_as_numpy(step, X**2, 0.1, inplace=True)


def test_sizes(assert_as_numpy):
    def function(x):
        rows, columns = x.shape
        halves = x.reshape(*x.shape[:-1], 2, -1)
        return x.sum() / x.size, x[: rows // 2] * columns, halves * x.ndim, sum(x) / len(x)

    assert_as_numpy(function, X.astype("f4"))


@pytest.mark.parametrize(
    "function",
    [lambda x: x.sum(0) / x.shape[0], lambda x: x.sum(0) / len(x), JOBS["jacobi"].function],
)
def test_a_new_shape_compiles_nothing(function, monkeypatch):
    kernel = tw.kernel(function)
    kernel(np.ones((40, 50)))
    monkeypatch.setattr(codegen, "object_code", lambda *_: pytest.fail("It compiled."))
    for shape in [(41, 70), (90, 33)]:
        x = np.random.default_rng(0).random(shape)
        np.testing.assert_allclose(kernel(x), function(x))


@pytest.mark.parametrize("name", ["jacobi", "rotary"])
def test_no_input_is_copied(name):
    kernel = tw.kernel(JOBS[name].function)
    arguments = JOBS[name].arguments(np.random.default_rng(0), 2**20)
    size = kernel(*arguments).nbytes
    tracemalloc.start()
    kernel(*arguments)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.1 * size


@pytest.mark.parametrize("index", [np.s_[:, :, :], np.s_[..., :, :, :], np.s_[..., ...]])
def test_whole_axes_that_the_array_lacks_are_refused(index):
    def assign(x):
        y = x.copy()
        y[index] = 1
        return y

    for function in (lambda x: x[index], assign):
        with pytest.raises(IndexError, match=r"too many indices|single ellipsis"):
            tw.kernel(function)(X)
