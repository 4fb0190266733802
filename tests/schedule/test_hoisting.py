"""Every device runs the same loops: work on broadcast operands first, and only once."""

import numpy as np
import pytest

import tilewise as tw
from tests.fake_gpu import gpu, to_gpu  # noqa: F401
from tests.numbers import assert_same_bits
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.runtime.kernel import graph_of

RANDOM = np.random.default_rng(5)


@tw.kernel
def scaled(x, channel, row):
    return x * tw.exp(tw.sin(channel) + row) + tw.log(channel)


def arguments(*shape):
    shapes = [shape, (shape[1], 1), (shape[2],)]
    return [RANDOM.uniform(0.5, 2, it).astype(np.float32) for it in shapes]


def one_op_at_a_time(x, channel, row):
    return x * tw.exp(tw.sin(channel) + row) + tw.log(channel)


@pytest.mark.parametrize(
    ("target", "loop"), [("cpu", "_loop:"), ("aarch64", "_loop:"), ("cuda", ".entry")]
)
def test_only_a_large_call_hoists(target, loop):
    assert scaled.source(*arguments(2, 8, 8), target=target).count(loop) == 1
    assert scaled.source(*arguments(2**14, 16, 16), target=target).count(loop) > 1


def test_a_gpu_gives_the_same_bits_with_hoisted_work(gpu):  # noqa: F811
    values = arguments(2**12, 32, 32)
    expected = one_op_at_a_time(*values)
    assert_same_bits(scaled(*map(to_gpu, values)).host, expected, values[:1])
    assert ["fma" in launch.ptx for launch in gpu.launches] == [True, True, False]
    assert_same_bits(run_on_gpu(graph_of(scaled), values)[0], expected, values[:1])


def test_hoisted_work_reads_an_argument_before_out_overwrites_it():
    x, _, row = arguments(64, 32, 32)
    channel = x[0, :, :1]
    expected = one_op_at_a_time(x, channel, row)
    np.testing.assert_array_equal(scaled(x, channel, row, out=x), expected)
