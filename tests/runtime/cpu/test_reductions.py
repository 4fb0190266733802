import pickle
import tracemalloc

import numpy as np
import pytest

import tilewise as tw
from tests.reduction_order import scrambled, sum_in_order
from tilewise.codegen.cpu.routines import compiled_routine
from tilewise.codegen.llvm.machine import Machine, host
from tilewise.runtime.graph_kernel import GraphKernel


@pytest.fixture
def threads():
    before = tw.get_num_threads()
    yield tw.set_num_threads
    tw.set_num_threads(before)


def noise(shape, seed=0, dtype="f4"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("seed", range(4))
def test_a_sum_is_added_in_the_stated_order_whatever_the_layout(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        length = int(rng.choice([2, 3, 9, 16, 31, 100, 256, 257, 777, 1300, 5000, 70_001]))
        others = [int(it) for it in rng.choice([1, 2, 5, 33, 1100], rng.integers(3))]
        while length * np.prod(others) > 2**20:
            others.pop()
        axis = int(rng.integers(len(others) + 1))
        x = noise((*others[:axis], length, *others[axis:]), seed)
        found = tw.sum(scrambled(x, rng), axis, precision="fast")
        np.testing.assert_array_equal(found, sum_in_order(x, axis), err_msg=f"{x.shape} {axis}")


def test_several_axes_are_added_one_by_one_the_long_ones_first():
    x = noise((300, 7, 260), dtype="f8")
    assert tw.sum(x) == sum_in_order(sum_in_order(sum_in_order(x, 2), 0), 0)


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "layer_norm", "rms_norm", "var", "prod"])
def test_a_rows_bits_depend_on_that_row_alone(name):
    rng = np.random.default_rng(0)
    function = getattr(tw, name)
    for length in (5, 300):
        x = noise((70, length)) * 3
        wanted = function(x, axis=-1)
        np.testing.assert_array_equal(function(x[41], axis=-1), wanted[41])
        np.testing.assert_array_equal(function(x.T.copy(), axis=0), wanted.T)
        np.testing.assert_array_equal(function(scrambled(x, rng)[3:], axis=1), wanted[3:])


@pytest.mark.parametrize("shape", [(2**21 + 5,), (700, 3000), (3, 700_001)])
def test_threads_change_no_bit(shape, threads):
    x, results = noise(shape), []
    kernel = tw.kernel(lambda x: (tw.softmax(x), tw.sum(tw.sin(x), 0)), precision="fast")
    for count in (1, 3):
        threads(count)
        results.append(kernel(x))
    np.testing.assert_equal(*results)


@pytest.mark.skipif(not host().has("avx2"), reason="runs code for older x86 processors")
@pytest.mark.parametrize(
    "machine",
    [
        Machine(host().triple, "x86-64"),
        Machine(host().triple, "x86-64-v3", "+avx2,+fma,+f16c", (("vector_bytes", 64),)),
    ],
    ids=["narrow vectors", "wide vectors"],
)
def test_the_instruction_set_changes_no_bit(machine, monkeypatch):
    def function(x):
        return tw.softmax(x), tw.layer_norm(x), tw.sum(x, 0, precision="fast"), tw.argmax(x, 1)

    x = noise((290, 301)) * 5
    wanted, asked = tw.kernel(function)(x), []
    monkeypatch.setattr("tilewise.runtime.cpu.call.host", lambda: asked.append(machine) or machine)
    np.testing.assert_equal(GraphKernel(function)(x), wanted)
    assert asked


def random_program(rng):
    """Steps of (function, its operands' places, options), which can run on NumPy too."""
    shapes, steps = [(6, 35, 20), (35, 1), (20,)], []
    while len(steps) < 6:
        first, second = len(shapes) - 1 - int(rng.integers(2)), int(rng.integers(len(shapes)))
        if rng.random() < 0.5 and shapes[first]:
            axes = tuple(
                {int(it) for it in rng.integers(len(shapes[first]), size=rng.integers(1, 3))}
            )
            options = {"axis": axes, "keepdims": bool(rng.random() < 0.6)}
            step = (str(rng.choice(["sum", "max", "mean", "std"])), [first], options)
        else:
            name = str(rng.choice(["add", "multiply", "tanh", "sin"]))
            step = (name, [first, second][: getattr(np, name).nin], {})
        try:
            shapes.append(
                getattr(np, step[0])(*(np.ones(shapes[n]) for n in step[1]), **step[2]).shape
            )
        except ValueError:
            continue
        steps.append(step)
    return shapes[:3], steps


@pytest.mark.parametrize("seed", range(12))
def test_a_fused_kernel_equals_its_ops_one_by_one(seed):
    rng = np.random.default_rng(seed)
    shapes, steps = random_program(rng)

    def run(library, *values):
        for name, places, options in steps:
            values += (getattr(library, name)(*(values[it] for it in places), **options),)
        return values[-3:]

    arrays = [scrambled(noise(shape, seed), rng) for shape in shapes]
    fused = tw.kernel(lambda *values: run(np, *values))(*arrays)
    for found, single, wide in zip(
        fused, run(tw, *arrays), run(np, *(it.astype("f8") for it in arrays)), strict=True
    ):
        np.testing.assert_array_equal(found, single, strict=True)
        np.testing.assert_allclose(found, wide, rtol=1e-3, atol=1e-3)


def test_rare_lanes_are_reduced_once():
    x = noise((9, 1000))
    x[:, ::37] = 1e20
    for axis in (0, 1):
        found = tw.kernel(lambda x, axis=axis: tw.sum(tw.sin(x), axis), precision="fast")(x)
        np.testing.assert_array_equal(found, sum_in_order(tw.sin(x, precision="fast"), axis))


def test_a_value_keeps_its_shape_though_it_is_constant():
    x = np.ones((3, 5), "f4")
    assert tw.kernel(lambda x: tw.sum(tw.where(True, 2.0, x), 1))(x).tolist() == [10] * 3


def test_a_result_without_its_axis_broadcasts_as_in_numpy():
    x = noise((600, 600), dtype="f8")
    np.testing.assert_allclose(tw.kernel(lambda x: x - x.max(1))(x), x - x.max(1))


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_what_feeds_a_reduction_is_never_stored_whole():
    a, points = noise(4000) / 4, noise((2000, 3))
    for axis in (None, 0, 1):
        outer = tw.kernel(lambda a, b, axis=axis: tw.sum(tw.exp(a * b), axis))
        assert peak_bytes(lambda outer=outer: outer(a[:, None], a)) < 2e6
    density = tw.kernel(lambda p, q: np.exp(-((p - q) ** 2).sum(-1)).mean(1))
    assert peak_bytes(lambda: density(points[:, None], points)) < 1e6
    wanted = np.exp(-((points[:9, None] - points) ** 2).sum(-1)).mean(1)
    np.testing.assert_allclose(density(points[:, None], points)[:9], wanted, rtol=1e-5)


def test_new_sizes_need_no_new_code():
    tw.layer_norm(noise((40, 128)), noise(128))
    before = compiled_routine.cache_info().misses
    for rows, length in ((7, 768), (300, 200), (3, 32_000)):
        tw.layer_norm(noise((rows, length)), noise(length))
    assert compiled_routine.cache_info().misses == before


def test_out_may_be_an_argument_or_larger_than_the_result():
    x = noise((50, 50))
    wanted = tw.softmax(x, 0)
    assert tw.softmax(x, 0, out=x) is x
    np.testing.assert_array_equal(x, wanted)
    tw.max(x, 1, out=x[0])
    np.testing.assert_array_equal(x[0], wanted.max(1))
    np.testing.assert_array_equal(tw.min(wanted, 1, out=np.empty((2, 50), ">f4"))[1], wanted.min(1))

    @tw.kernel(inplace=True)
    def centre(p):
        p -= p.mean(axis=0)

    y = wanted.copy()
    centre(y)
    np.testing.assert_array_equal(y, wanted - tw.mean(wanted, 0))


def test_numpys_spellings():
    def function(x):
        return (
            np.sum(x, 1, np.float32, keepdims=True),
            x.std(0, ddof=1),
            np.var(x, correction=1),
            np.amax(x, axis=(0, 1)),
            x.argmin(axis=-1),
            (x > 1).any(1),
            np.add.reduce(x),
            x.sum(where=x > 0),
            np.logaddexp.reduce(x, axis=1),
        )

    x = noise((4, 9), dtype="f8")
    for found, wanted in zip(tw.kernel(function)(x), function(x), strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_a_pickled_kernel_reduces_any_dtype():
    kernel = tw.kernel(lambda x, w: tw.rms_norm(x, w) - x.mean((0, 1), keepdims=True))
    x = noise((3, 8))
    fresh = pickle.dumps(kernel)
    wanted = kernel(x, x[0])
    for saved in (fresh, pickle.dumps(kernel)):
        np.testing.assert_array_equal(pickle.loads(saved)(x, x[0]), wanted)
        assert pickle.loads(saved)(x.astype("f2"), 2.0).dtype == "f2"


def test_what_takes_no_reductions_says_so(tmp_path):
    kernel, x = tw.kernel(lambda x: tw.softmax(x)), noise((3, 8))
    for call in (
        lambda: kernel.plan(x, target="ax620e"),
        lambda: kernel(np.ma.masked_less(x, 0)),
    ):
        with pytest.raises(tw.UnsupportedError, match=r"^softmax works along an axis"):
            call()
    assert "fmla" in kernel.source(x, target="aarch64")
