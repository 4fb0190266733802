"""Updates in place, against what NumPy does with the same function."""

import pickle
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import tilewise as tw
from tests.fake_gpu import gpu, to_gpu  # noqa: F401


def descend(p, g):
    p -= 0.1 * g


def descend_and_return(p, g):
    p -= 0.1 * g
    return p


def momentum(p, g, v, rate):
    rate *= 0.5
    v *= 0.9
    v += g
    p -= rate * v
    return v * 2, p


def through_an_alias(p, g):
    other, copy, total = p, +p, p + g
    same = total
    other += 1
    same *= p
    return copy + total


def assign(p, g):
    p[...] = g
    g[:] **= 2
    return p + 1


def by_ufunc(p, g):
    np.multiply(p, g, out=p)


inner = tw.kernel(descend)


def nested(p, g):
    inner(p, g)
    return p * 2


def arrays(*shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [random.uniform(1, 9, shape).astype(dtype) for shape in shapes]


CASES = {
    "nothing returned": (descend, arrays(40, 40)),
    "returned": (descend_and_return, arrays((3, 40), 40)),
    "wider operand": (descend, [*arrays(40), *arrays(40, dtype="float64")]),
    "several": (momentum, [*arrays(40, 40, 40), 0.5]),
    "a NumPy scalar": (momentum, [*arrays(40, 40, 40), np.float32(0.5)]),
    "alias": (through_an_alias, arrays(40, 40)),
    "assigned keeps its shape": (assign, arrays((3, 40), 40)),
    "assigned to integers": (assign, [*arrays(40, dtype="int16"), *arrays(40)]),
    "ufunc": (by_ufunc, arrays(40, 40, dtype="float16")),
    "nested": (nested, arrays(40, 40)),
}


def copies(arguments):
    return [it.copy() if isinstance(it, np.ndarray) else it for it in arguments]


@pytest.mark.parametrize("pickled", [False, True], ids=["", "pickled"])
@pytest.mark.parametrize(("function", "arguments"), CASES.values(), ids=CASES)
def test_arguments_and_results_end_up_as_in_numpy(function, arguments, pickled):
    kernel = tw.kernel(function, strict=True)
    kernel = pickle.loads(pickle.dumps(kernel)) if pickled else kernel
    ours, theirs = copies(arguments), copies(arguments)
    for _ in range(2):
        results, expected = kernel(*ours), function(*theirs)
        if not isinstance(expected, tuple):
            results, expected = [results], [expected]
        for one, other in zip([*results, *ours], [*expected, *theirs], strict=True):
            np.testing.assert_array_equal(one, other, strict=True)
        for result, wanted in zip(results, expected, strict=True):
            assert (result is ours[0]) == (wanted is theirs[0])


@pytest.mark.parametrize("function", [descend_and_return, through_an_alias, assign])
def test_with_the_option_off_arguments_stay(function):
    kernel, arguments = tw.kernel(function, inplace=False), arrays(5, 5)
    for run in (kernel, pickle.loads(pickle.dumps(kernel))):
        np.testing.assert_array_equal(run(*arguments), function(*arrays(5, 5)))
        np.testing.assert_array_equal(arguments, arrays(5, 5))


def test_updating_a_number_or_a_computed_value_is_no_cause_to_warn():
    @tw.kernel
    def scaled(x, rate):
        rate *= 2
        x = x * rate
        x += 1
        return x

    with warnings.catch_warnings(action="error"):
        assert scaled(np.ones(1), 2).tolist() == [5]


def test_keywords_views_and_masks():
    kernel, [p, g] = tw.kernel(descend, inplace=True), arrays(9, 4)
    expected = p.copy()
    descend(expected[1::2], g)
    kernel(g=g, p=p[1::2])
    np.testing.assert_array_equal(p, expected)
    masked = np.ma.array([1.0, 2.0])
    kernel(masked, np.ma.array([10.0, 10.0], mask=[0, 1]))
    assert masked.tolist() == [0, None]


def test_an_overlap_gives_numpys_result():
    [p], [expected] = arrays(50), arrays(50)
    for function, own in ((tw.kernel(descend, strict=True), p), (descend, expected)):
        function(own[1:], own[:-1])
    for function, own in ((tw.kernel(momentum, strict=True), p), (momentum, expected)):
        function(own, own.copy(), own, 0.5)
    np.testing.assert_array_equal(p, expected)
    with pytest.raises(ValueError, match="share memory"):
        pickle.loads(pickle.dumps(tw.kernel(momentum)))(p, p.copy(), p, 0.5)
    np.testing.assert_array_equal(p, expected)


def test_tensors_follow_pytorchs_rules():
    torch = pytest.importorskip("torch")
    kernel, g = tw.kernel(descend_and_return, inplace=True), torch.ones(3)
    p = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        kernel(p, g)
    with torch.no_grad():
        assert kernel(p, g) is p
        torch.compile(lambda p, g: kernel(p, g * 2), backend="eager")(p, g)
    torch.testing.assert_close(p.detach(), torch.full((3,), 0.7))


def test_gpu_arrays_are_updated_where_they_lie(gpu):  # noqa: F811
    arguments = arrays(40, 40)
    p, g = map(to_gpu, arguments)
    tw.kernel(descend, inplace=True)(p, g)
    descend(*arguments)
    np.testing.assert_array_equal(p.host, arguments[0])


@pytest.mark.parametrize(
    ("p", "word"),
    [
        ([1.0, 2.0], "list"),
        (pd.Series([1.0, 2.0]), "align"),
        (da.ones(2), "Array"),
        (np.ones(2, int), "float64 result"),
        (np.ones(1), "shape"),
        (np.frombuffer(bytes(16)), "read-only"),
    ],
)
def test_what_a_saved_kernel_cannot_update_is_named(p, word):
    with pytest.raises(tw.TilewiseError, match=word):
        pickle.loads(pickle.dumps(tw.kernel(descend)))(p, np.ones(2))
