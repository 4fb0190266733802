"""The GPU's code, emulated on the CPU, against the CPU back end and NumPy."""

import mmap

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tilewise as tw
from tests.fake_gpu import CuPyArray, to_gpu
from tests.op_selection import chosen_entries
from tilewise.codegen.cuda import launches
from tilewise.ir.dtypes import BFLOAT16, FLOAT32
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.runtime.kernel import graph_of
from tools.op_matrix import EVERY_DTYPE, batches, differences, mismatches, operands

pytestmark = pytest.mark.usefixtures("gpu")
RANDOM = np.random.default_rng(7)


def assert_same_as_cpu(kernel, *arguments):
    expected = kernel(*(getattr(argument, "host", argument) for argument in arguments))
    assert len(differences(np.asarray(expected), kernel(*arguments).host)) == 0


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_ops_give_the_bits_of_the_cpu(dtype):
    inputs = operands(dtype, 40)
    for batch in batches(dtype, chosen_entries(dtype, FLOAT32)):
        assert mismatches(batch, inputs, run_on_gpu(graph_of(batch.kernel), inputs)) == []


def test_the_sign_of_a_float16_nan_reaches_copysign():
    signs = np.array([0x7E00, 0xFE00], np.uint16).view(np.float16)
    assert tw.copysign(2.0, to_gpu(signs)).host.tolist() == [2, -2]


@pytest.mark.parametrize("dtype", ["float64", "float32", BFLOAT16, "uint8"], ids=str)
@pytest.mark.parametrize("most_blocks", [2, 2**31 - 1])
def test_every_element_is_written_once_and_nothing_else(dtype, most_blocks, monkeypatch):
    monkeypatch.setattr(launches, "_MOST_BLOCKS", most_blocks)
    for count in (0, 1, 255, 256, 257, 1023, 1024, 2047, 2048, 2049, 4095, 4096, 5 * 4096 + 3071):
        memory = to_gpu(RANDOM.integers(0, 100, count + 64).astype(dtype))
        expected = memory.host.copy()
        expected[32 : 32 + count] += 1
        view = memory[32 : 32 + count]
        tw.add(view, 1, out=view)
        assert np.array_equal(memory.host, expected)


def test_rare_lanes_among_ordinary_ones_are_mended():
    x = RANDOM.uniform(-4, 4, 5000).astype(np.float32)
    x[::37] *= 1e30
    assert_same_as_cpu(tw.sin, to_gpu(x))


@st.composite
def views(draw, shape, dtype, *, may_broadcast=True):
    """A view of the shape or of one that broadcasts to it, and the memory under it."""
    if may_broadcast:
        shape = [draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, 1)) :]]
    axes = list(range(len(shape)))
    order = draw(st.just(axes) | st.permutations(axes))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    margins = [draw(st.sampled_from([0, 0, 1, 8])) for _ in shape]
    room = [n * abs(step) + margin for n, step, margin in zip(shape, steps, margins, strict=True)]
    memory = to_gpu(RANDOM.integers(1, 100, [room[axis] for axis in order]).astype(dtype))
    view = memory.transpose(np.argsort(order))[(*(slice(it, None) for it in margins), ...)]
    return view[(*(slice(None, None, step) for step in steps), ...)], memory


@settings(
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.data())
def test_any_strides_and_broadcasting_agree_with_numpy(data):
    shape = data.draw(st.sampled_from([(4500,), (9, 520), (1500, 3), (3, 7, 216), (2, 5, 11, 43)]))
    dtypes = st.sampled_from(["float32", "int16", "uint8"])
    (a, _), (b, _) = (data.draw(views(shape, data.draw(dtypes))) for _ in range(2))
    expected = a.host - b.host
    assert np.array_equal(tw.subtract(a, b).host, expected)

    out, memory = data.draw(views(shape, expected.dtype, may_broadcast=False))
    before = memory.host.copy()
    tw.subtract(a, b, out=out)
    after = memory.host.copy()
    memory.host[...] = before
    out.host[...] = expected
    assert np.array_equal(after, memory.host)


@pytest.mark.parametrize("offset", [0, 1, 2, 4])
def test_arrays_at_any_offset_use_vectors_only_where_aligned(offset):
    x, rows = to_gpu(RANDOM.random(5000, np.float32)), to_gpu(RANDOM.random((9, 522), np.float32))
    assert_same_as_cpu(tw.multiply, x[offset : offset + 4500], x[:4500])
    assert_same_as_cpu(tw.multiply, rows[:, :512], x[offset : offset + 512])


@pytest.mark.parametrize("dtype", ["float32", "float16", BFLOAT16], ids=str)
@pytest.mark.parametrize("length", [1024, 1023])
def test_snake_with_a_parameter_for_each_channel(dtype, length):
    snake = tw.kernel(lambda x, alpha: x + tw.sin(alpha * x) ** 2 / alpha, precision="fast")
    x, alpha = RANDOM.normal(size=(2, 5, length)), RANDOM.uniform(0.5, 2, (5, 1))
    assert_same_as_cpu(snake, to_gpu(x.astype(dtype)), to_gpu(alpha.astype(dtype)))


def test_indices_and_offsets_past_32_bits(gpu):
    """Only the last block runs, on sparse memory of 5 GiB."""
    rows, length = 5, 2**30
    try:
        sparse = mmap.mmap(-1, rows * length, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
    except OSError:
        pytest.skip("can't reserve 5 GiB of addresses")
    out = np.frombuffer(sparse, np.uint8).reshape(rows, length)
    column = to_gpu(np.arange(1, rows + 1, dtype=np.uint8)[:, None])
    gpu.runs_last_block_only = True
    tw.duplicate(column, out=CuPyArray(out))
    assert gpu.launches[0].blocks * 4096 == rows * length
    assert out[-1, -4097:].tolist() == [0] + [5] * 4096


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_tables_follow_scalars_on_the_host_and_on_the_device(gpu, dtype):
    @tw.kernel
    def chain(q, scale, zero_point, x):
        y = tw.tanh(tw.dequantize(q, scale, zero_point))
        return tw.quantize(y, 0.01, 3, dtype), y * x, y > 0.5

    q = to_gpu(RANDOM.integers(0, 256, 9001).astype(dtype))
    x = to_gpu(RANDOM.random(9001, np.float32))
    for scale in (0.02, 0.3):
        zero_point = to_gpu(np.array(9, dtype))
        expected = chain(q.host, scale, zero_point.host, x.host)
        for wanted, result in zip(expected, chain(q, scale, zero_point, x), strict=True):
            assert np.array_equal(result.host, wanted)
    assert ["ld.shared" in launch.ptx for launch in gpu.launches] == [True, True]


def test_tables_too_large_for_shared_memory_are_not_used(gpu):
    @tw.kernel
    def wide(q, x):
        for term in range(25):
            x = x * tw.sqrt(tw.cast(q, "float64") + term)
        return x

    assert_same_as_cpu(wide, to_gpu(np.arange(256, dtype="u1")), to_gpu(RANDOM.random(256)))
    assert ".shared" not in gpu.launches[0].ptx


def test_a_long_kernel_calls_its_ops_as_subroutines():
    @tw.kernel
    def long(x):
        for _ in range(30):
            x = tw.sin(x) * 3
        return x

    assert_same_as_cpu(long, to_gpu(RANDOM.normal(size=700).astype(np.float32)))
