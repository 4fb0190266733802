"""Arithmetic on a kernel's Python integers gives Python's answer, or an error."""

import pickle

import numpy as np
import pytest

import tilewise as tw

X = np.float32([1, 2, 3])
BYTES = np.uint8([1, 100])


@pytest.mark.parametrize(
    ("function", "x", "good", "bad", "words"),
    [
        (lambda x, n: x * 2**-n, X, -3, 3, r"pow\(2, -3\).*2\.0\*\*n"),
        (lambda x, n: x * 10**n, X, 18, 30, r"pow\(10, 30\)"),
        (lambda x, n: x / (1 << n), X, 62, 63, "left_shift"),
        (lambda x, n: x * (n * n // 7), X, 2**31, 2**32, "multiply"),
        (lambda x, n: x + 2 * n, BYTES, 50, 150, "300 does not fit uint8"),
        (lambda x, n: x + -n, BYTES, -1, 1, "-1 does not fit uint8"),
        (lambda x, n: x & (2**n - 1), BYTES, 4, 9, "511 does not fit uint8"),
    ],
)
def test_a_call_gives_pythons_answer_and_a_graph_refuses_to_wrap(function, x, good, bad, words):
    kernel = tw.kernel(function)
    saved = pickle.loads(pickle.dumps(kernel))
    for run in (kernel, saved):
        np.testing.assert_array_equal(run(x, good), function(x, good), strict=True)
    with pytest.raises(ValueError, match=words):
        saved(x, bad)
    if x.dtype == np.uint8:
        with pytest.raises(OverflowError):
            kernel(x, bad)
    else:
        np.testing.assert_array_equal(kernel(x, bad), function(x, bad), strict=True)


def test_an_op_on_scalars_alone_wraps_as_numpys_does():
    assert tw.multiply(2**62, 6) == np.multiply(2**62, 6)


def test_a_constant_is_rounded_once_like_an_argument():
    just_past_a_tie = 2**62 + 2**38 + 1
    constant = tw.kernel(lambda x: x * just_past_a_tie)(X)
    assert constant[0] == tw.multiply(X, just_past_a_tie)[0] == 2.0**62 + 2.0**39


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, flag: x * (1 - flag),
        lambda x, flag: x * (flag + flag - -flag),
        lambda x, flag: x * (0.5 * (flag + 1 > 1)),
        lambda x, flag: (x > 1) & flag,
        lambda x, flag: (x > 1) + flag,
        lambda x, flag: (x > 1) ^ (flag | (flag == 0)),
    ],
)
def test_python_bools_are_weak_and_add_up_as_integers(function, flag):
    for x in (X, BYTES):
        np.testing.assert_array_equal(tw.kernel(function)(x, flag), function(x, flag), strict=True)
