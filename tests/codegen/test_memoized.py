"""A table of all 65,536 results gives the bits of the loop that it stands for."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits

CODES = np.random.default_rng(0).permutation(2**16).astype(np.uint16)


def chain(x):
    return tw.gelu(tw.sin(x))


def has_table(kernel, *arguments, **options):
    return ".results" in kernel.source(*arguments, **options)


def in_short_runs(kernel, x):
    assert not has_table(kernel, x[:2048])
    return np.concatenate([kernel(run) for run in x.reshape(-1, 2048)])


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (chain, np.float16),
        (chain, ml_dtypes.bfloat16),
        (lambda x: chain(x) > 0.25, np.float16),
        (lambda x: chain(x.astype(np.float32)), np.int16),
        (lambda x: np.where(x > 9, chain(x.astype(np.float32)), 0).astype(np.float16), np.uint16),
    ],
)
def test_every_input_at_any_length_and_place(function, dtype):
    kernel, x = tw.kernel(function, precision="high"), CODES.view(dtype)
    assert has_table(kernel, x)
    wanted = in_short_runs(kernel, x)
    for part in (slice(None), slice(1, -2), slice(5, 9000)):
        assert_same_bits(kernel(x[part]), wanted[part])
    assert_same_bits(kernel(x.reshape(64, -1)[:, 3:]), wanted.reshape(64, -1)[:, 3:])


def test_threads_that_come_first_together_and_work_in_place():
    kernel, x = tw.kernel(lambda x: chain(x + x), precision="high"), CODES.view(np.float16)
    copies = [np.tile(x, 4) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda copy: kernel(copy, out=copy), copies))
    for copy in copies:
        assert_same_bits(copy, np.tile(in_short_runs(kernel, x), 4))


def test_a_cheap_loop_and_one_with_a_number_compute():
    x = CODES.view(np.float16)
    assert not has_table(tw.kernel(lambda x: x * x), x)
    assert not has_table(tw.kernel(lambda x, scale: chain(x * scale)), x, 2.0)
