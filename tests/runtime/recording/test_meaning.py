"""Results, types, views, updates and errors are the plain function's."""

import functools
import math
import os
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import scipy.optimize
import scipy.special

import tilewise as tw

X = np.array([1.0, 2, 3])
M = np.arange(6.0).reshape(2, 3)


@functools.singledispatch
def dispatched(x):
    return -x


@dispatched.register
def _(x: np.ndarray):
    return x + 1


def caught(x):
    try:
        return np.cumsum(x)
    except BaseException:
        return x


def handled(x, n):
    try:
        return x * (1 / n)
    except ZeroDivisionError:
        return x - 1


def own_out(x, out=None):
    out = np.zeros(3) if out is None else out
    out += x
    return out


def contiguous_copy(m):
    y = np.ascontiguousarray(m.T)
    y *= 2
    return y.T + m


def assigned_whole(m, value):
    y = np.zeros(3)
    y[:] = value(m)
    return y[0]


def repeated_values(m):
    y = m * 1
    np.putmask(y, m > 0, m[:, :1])
    return y


def masked_column(m):
    y = m + 1
    y[m[:, 0] > 0, 1] = 0
    return y


def grid(x):
    rows, columns = np.mgrid[0:2, 0:3]
    return rows * x + columns


def uninitialized(x):
    y = np.ndarray(x.shape)
    y[...] = x * 2
    return y


def shrinking(x):
    x = x + 1
    for _ in range(500):
        x = x[1:]
    return x * 2


def iterated(x):
    while np.abs(x).max() > 0.1:
        x = x / 2
    return x


def half_done(x):
    x += 1
    x += np.ones(5)


def add_half(x):
    x += 0.5


def raising(x):
    with np.errstate(all="raise"):
        return 1 / (x - 1)


def extended(x, more):
    mine = same = [x]
    mine += more
    return sum(same)


def matched(x):
    match x:
        case np.ndarray():
            return x + 1


CASES = [
    (lambda x: x + 1 if type(x) is np.ndarray else x, X),
    (lambda x: dispatched(x) * 2, X),
    (lambda x, k: x * len(k) if hasattr(k, "__len__") else x * k, X, 2.0),
    (lambda x: x + isinstance(x.shape, tuple) + isinstance(x.sum(), float), X),
    (lambda x, n: x * {"2": 5}.get(str(n), 1), X, 2),
    (lambda x: x + (x.dtype.type is np.float64) + (x.__class__ is np.ndarray), X),
    (caught, X),
    (handled, X, 0),
    (lambda w, on: (w * w).sum() if on else 0.0, X, False),
    (lambda a, b: np.concatenate(a + b), [X], [X * 2]),
    (lambda x: x**-1, np.array([2])),
    (lambda x, y: x**y, np.array([2, 3]), np.array([2, -1])),
    (lambda x: x[x > 9].max(), X),
    (lambda x, n: x * (1 / n), X, 0),
    (lambda x, n: x + n, np.uint8([1]), 300),
    (lambda x: np.average(x, weights=x - 2), X),
    (lambda x: np.digitize(x, x * [1, -1, 1]), X),
    (add_half, np.array([1, 2])),
    (raising, X),
    (half_done, X),
    (lambda x: (x, None), X),
    (lambda x: {"y": [x * 2, x.shape], "n": len(x), "mean": x.mean()}, X),
    (lambda a, b: np.max([a, b], axis=0), X, -X),
    (lambda a, b: a * b, 2, 3),
    (lambda x: (np.allclose(x, x), np.count_nonzero(x), np.where(x[0], 1, 2)), X),
    (masked_column, M),
    (grid, X),
    (uninitialized, X),
    (lambda x: np.isin(x, {1.0, 3.0}), X),
    (lambda x: np.array(x, ndmin=2) + 1, X),
    (lambda x, table: x * table["new"], X, defaultdict(int)),
    (shrinking, np.arange(510.0)),
    (contiguous_copy, np.ones((2, 3))),
    (assigned_whole, M, lambda m: m.mean(0, keepdims=True)),
    (assigned_whole, M, lambda m: m),
    (repeated_values, M),
    (iterated, X),
    (lambda m: np.sort(np.sin(m) @ m.T)[::-1] + 1, M),
    (lambda x: abs(np.fft.fft(x * 2)) * 1j, X),
    (lambda x: scipy.special.logsumexp(x) + math.sin(x[0]), X),
    (lambda x: x * 2, [1, 2]),
    (extended, X, [X]),
    (matched, X),
    (lambda x, y: x, X),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
@pytest.mark.parametrize("precision", [None, "high"])
def test_a_kernel_gives_what_its_function_gives(case, precision, assert_as_function):
    if precision and case[0] is extended:
        pytest.skip("Only the plain function can tell += from + on a list.")
    assert_as_function(*case, options={"precision": precision})


def test_the_same_array_twice_is_told_from_two():
    kernel = tw.kernel(lambda a, b: a + 1 if a is b else a - 1)
    for _ in range(4):
        assert (kernel(X, X.copy())[0], kernel(X, X)[0]) == (0, 2)


def test_a_result_is_a_view_where_the_functions_is():
    def views(x):
        y = x * 2
        return x, x[1:], y, y[::-1], x.copy()

    kernel = tw.kernel(views, strict=True)
    for _ in range(3):
        x = X.copy()
        same, tail, y, flipped, own = kernel(x)
        tail[:], flipped[0] = 0, -1
        assert same is x
        assert [x.tolist(), y.tolist(), own.tolist()] == [[1, 0, 0], [2, 4, -1], [1, 2, 3]]


def test_results_lie_in_memory_as_numpys_do():
    def function(m):
        return m * 2, m.copy() + 1, (m + 1).T * 2, np.zeros(m.shape) + 1

    m = np.asfortranarray(M)
    found = tw.kernel(function, strict=True)(m)
    assert [array.strides for array in found] == [array.strides for array in function(m)]


def test_a_functions_own_out_is_its_own(assert_as_function):
    assert_as_function(own_out, X, out=np.full(3, 10.0))
    assert_as_function(own_out, X, out=None)


def test_code_for_arrays_also_takes_lists_where_it_would_fail():
    assert tw.kernel(lambda x: x / 2)([1, 2]).tolist() == [0.5, 1]
    assert tw.kernel(lambda x: np.sin(x) * 0, strict=True)([1, 2]).tolist() == [0, 0]


def test_a_setting_to_raise_errors_counts_from_the_next_call():
    for kernel in (tw.kernel(lambda x: 1 / x), tw.kernel(lambda x: 1 / x, strict=True)):
        assert [kernel(X - 1)[0] for _ in range(4)] == [np.inf] * 4
        with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
            kernel(X - 1)


def test_with_inplace_off_the_function_works_on_copies():
    def function(p, state):
        p -= 1
        state["m"][0] = 5
        return p.sum() + state["m"]

    kernel, p, state = tw.kernel(function, inplace=False), X.copy(), {"m": X.copy()}
    for _ in range(3):
        assert kernel(p, state).tolist() == [8, 5, 6]
    np.testing.assert_array_equal([p, state["m"]], [X, X])


def test_scipys_ufuncs_fuse_under_its_array_api_setting():
    code = (
        "import numpy as np, tilewise as tw; from scipy import special; x = np.arange(3.0); "
        "assert (tw.kernel(lambda x: special.erf(x), strict=True)(x) == tw.erf(x)).all()"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True
    )


def test_the_largest_of_some_integers_at_a_named_precision(assert_as_function):
    assert_as_function(lambda x: x[x > 3].max() * 2, np.arange(9), options={"precision": "high"})


def test_a_masked_out_that_is_read_only_gets_numpys_error(assert_as_function):
    def function(x):
        np.negative(x, out=np.broadcast_to(x[0], x.shape), where=x > 1)

    assert_as_function(function, np.ones((2, 3)))
