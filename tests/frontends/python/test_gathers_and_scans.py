"""Gathers, searches and scans give NumPy's very results, recorded and as one graph."""

import pickle

import numpy as np
import pytest

import tilewise as tw
from tests.fake_gpu import gpu, to_gpu  # noqa: F401
from tests.reduction_order import scrambled
from tests.schedule.programs import as_graph, program_of
from tilewise.ir.loops import Space
from tilewise.runtime.indices import _scatter

# A lone, small gather is left to NumPy.
pytestmark = pytest.mark.filterwarnings("ignore:Nothing of")
WAYS = pytest.mark.parametrize(
    "way", [as_graph, tw.kernel(strict=True), tw.kernel], ids=["graph", "strict", "plain"]
)

# x has three axes. i has one and j has two, and both fit every axis of x.
GATHERS = {
    "rows": lambda x, i, j: x[i] * 2,
    "table": lambda x, i, j: x[0, 0][j] + 1,
    "middle": lambda x, i, j: x[:, j],
    "last": lambda x, i, j: x[..., i] - x[..., i[::-1]],
    "pair": lambda x, i, j: x[i, j],
    "apart": lambda x, i, j: x[i, :, j],
    "integer": lambda x, i, j: x[1, 1:, None, j],
    "list": lambda x, i, j: x[:, [2, 0, -1]] * 3,
    "computed": lambda x, i, j: (x * x - x.max(0))[j],
    "small of computed": lambda x, i, j: (x * x - x.max(0))[i[:2], i[:2]],
    "of a join": lambda x, i, j: np.concatenate([x, x[::-1] + 1], 1)[:, i],
    "twice": lambda x, i, j: x[i][:, i][..., i[i]],
    "summed": lambda x, i, j: x[:, j].max((1, 2)),
    "take": lambda x, i, j: np.take(x, j, 1),
    "take flat": lambda x, i, j: x.take(j * 3),
    "take wrap": lambda x, i, j: np.take(x, j * 7, -1, mode="wrap"),
    "take clip": lambda x, i, j: np.take(x, j * 7, 0, mode="clip"),
    "along": lambda x, i, j: np.take_along_axis(x, x.argmax(1, keepdims=True), 1),
    "along, broadcast": lambda x, i, j: np.take_along_axis(x, i[None, None], -1),
    "of a range": lambda x, i, j: np.arange(x.shape[0])[j] + np.ones(x.shape[1])[j],
    "windows": lambda x, i, j: np.lib.stride_tricks.sliding_window_view(x[0, 0] * 2, 2)[i // 2],
}
SCANS = {
    "last": lambda x: np.cumsum(x, -1),
    "first": lambda x: np.cumsum(x * 3, 0) - x,
    "middle": lambda x: (x.cumsum(1), (x + 1).cumsum(1) * 2, x.max(1)),
    "flat": lambda x: x.cumsum(),
    "two axes": lambda x: x.cumsum(0).cumsum(2)[::-1],
    "product": lambda x: np.cumprod(x % 3, 1),
    "backwards": lambda x: np.add.accumulate(x[..., ::-1], 2)[..., ::-1],
    "drawdown": lambda x: np.maximum.accumulate(x, 1) - np.minimum.accumulate(x, 2),
    "flags": lambda x: (np.cumsum(x > 0, 2), np.logical_or.accumulate(x > 2, 0)),
    "initial": lambda x: np.cumulative_sum(x, axis=1, include_initial=True),
    "of a join": lambda x: np.cumsum(np.concatenate([x, x + 1], 2), 2),
    "gathered": lambda x: x.cumsum(0)[[1, 0, 1]],
}


def assert_same(found, wanted):
    pairs = zip(found, wanted, strict=True) if isinstance(wanted, tuple) else [(found, wanted)]
    for ours, theirs in pairs:
        np.testing.assert_array_equal(ours, theirs.astype(theirs.dtype.type), strict=True)


def _array(rng, shape, dtype):
    return scrambled((rng.standard_normal(shape) * 4).astype(dtype), rng, swaps=False)


@WAYS
@pytest.mark.parametrize("name", GATHERS)
def test_gathers(name, way):
    function, rng = GATHERS[name], np.random.default_rng(len(name))
    kernel = way(function)
    for shape, dtype in [((4, 5, 6), "f8"), ((30, 41, 19), "f4"), ((31, 20, 67), "i2")]:
        least = min(shape)
        i, j = (rng.integers(-least, least, own) for own in ((least,), (3, least)))
        arguments = _array(rng, shape, dtype), i, j.astype("i4")
        assert_same(kernel(*arguments), function(*arguments))


@WAYS
@pytest.mark.parametrize("name", SCANS)
def test_scans_have_numpys_bits(name, way):
    function, rng = SCANS[name], np.random.default_rng(len(name))
    kernel = way(function)
    for shape, dtype in [((3, 1, 5), "f8"), ((40, 50, 77), "f4"), ((9, 300, 3), "i1")]:
        x = _array(rng, shape, dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            assert_same(kernel(x), function(x))


def test_scans_keep_zeros_and_nans():
    x = np.array([-0.0, -0.0, 1, np.nan, 2, -np.inf])
    for function in (np.cumsum, np.nancumsum, np.maximum.accumulate, np.minimum.accumulate):
        found = as_graph(lambda x: function(x))(x)  # noqa: B023
        assert_same(found, function(x))
        assert np.signbit(found[:2]).all()


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", ">f4", "i8"])
@pytest.mark.parametrize("index_dtype", ["u1", "i1", "u4", "u8"])
def test_any_dtypes(dtype, index_dtype):
    rng = np.random.default_rng(0)
    table, i = rng.integers(0, 3, 300).astype(dtype), rng.integers(0, 128, 999).astype(index_dtype)
    assert_same(as_graph(lambda table, i: table[i])(table, i), table[i])


@WAYS
@pytest.mark.parametrize("bad", [50, -51, 2**62, -(2**63)])
def test_an_index_out_of_range_raises_and_nothing_is_written(way, bad):
    def function(total, x, i):
        total += x[:, i].sum(1)

    kernel, x, i, total = way(function), np.ones((3, 50)), np.zeros(5000, int), np.zeros(3)
    for _ in range(4):
        kernel(total, x, i)
    i[4321] = bad
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 1 with size 50"):
        kernel(total, x, i)
    assert total.tolist() == [20_000] * 3


@WAYS
def test_a_gather_into_its_own_array(way):
    def shuffle(x, i):
        x[...] = x[i] + 1

    kernel, rng = way(shuffle), np.random.default_rng(0)
    for size in (7, 50_000):
        x, i = rng.random(size), rng.permutation(size)
        wanted = x[i] + 1
        kernel(x, i)
        assert_same(x, wanted)


def test_only_the_elements_that_are_taken_are_computed():
    def loss(x, labels):
        return np.take_along_axis(
            x - np.log(np.exp(x).sum(1, keepdims=True)),
            labels,
            1,
        )

    x, labels = np.ones((500, 3000)), np.zeros((500, 1), int)
    program = program_of(
        lambda x, labels: np.take(np.exp(x), labels, 0, mode="clip"), x, labels[:2]
    )
    assert not [buffer for buffer in program.buffers_in(Space.HEAP) if len(buffer.shape) == 2]
    np.testing.assert_allclose(as_graph(loss)(x, labels), -np.log(3000))


@WAYS
@pytest.mark.parametrize("length", [1, 2, 3, 8, 100, 5000])
def test_tables_of_any_length(way, length):
    def function(x, xp, fp):
        return (
            np.interp(x, xp, fp),
            np.interp(x, xp, fp, -1.0, 7.0),
            np.searchsorted(xp, x),
            xp.searchsorted(x, "right"),
            np.digitize(x, xp),
            np.digitize(x, xp[::-1], right=True),
        )

    rng = np.random.default_rng(length)
    xp, fp = np.sort(rng.standard_normal(length).round(2)), rng.standard_normal(length)
    x = np.concatenate([rng.standard_normal(3000) * 2, xp, [np.nan, np.inf, -np.inf]])
    for values in (x, np.sort(x)):
        assert_same(way(function)(values, xp, fp), function(values, xp, fp))


def test_an_unsorted_table_gives_numpys_answer():
    def function(x, xp):
        return np.interp(x, xp, xp) + np.searchsorted(xp, x)

    x, xp = np.random.default_rng(0).random((2, 5000))
    assert_same(tw.kernel(function)(x, xp), function(x, xp))


@WAYS
def test_interp_needs_a_value_for_each_point(way):
    with pytest.raises((ValueError, tw.UnsupportedError), match=r"length|for each point"):
        way(lambda x, xp, fp: np.interp(x, xp, fp))(np.ones(999), np.arange(300.0), np.ones(299))


def test_they_are_pickled():
    def function(x, i):
        return np.searchsorted(x.cumsum(), x[i]) + x[None][0 * i, i]

    kernel, x, i = tw.kernel(function), np.arange(9.0), np.array([8, 2, -3])
    kernel(x, i)
    assert_same(pickle.loads(pickle.dumps(kernel))(x, i), function(x, i))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", ["rows", "table", "apart", "computed", "summed", "along"])
def test_gathers_on_a_gpu(name):
    rng = np.random.default_rng(0)
    arguments = rng.random((9, 11, 16), "f4"), rng.integers(-9, 9, 9), rng.integers(0, 9, (3, 9))
    found = tw.kernel(GATHERS[name])(*map(to_gpu, arguments))
    assert_same(found.host, GATHERS[name](*arguments))


@pytest.mark.usefixtures("gpu")
def test_a_gpu_checks_indices_and_refuses_scans():
    x = to_gpu(np.ones(5))
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        tw.kernel(lambda x, i: x[i] + 1)(x, to_gpu(np.array([1, 5])))
    with pytest.raises(tw.UnsupportedError, match="cumsum"):
        tw.kernel(lambda x: np.cumsum(x + 1))(x)


def test_dask_looks_up_tables_and_refuses_the_rest():
    da = pytest.importorskip("dask.array")

    def function(x, xp, i):
        return np.interp(x, xp, xp * 2) + xp[i] + np.digitize(x, xp)

    rng = np.random.default_rng(0)
    x, xp, i = rng.random((20, 9)), np.linspace(0, 1, 300), rng.integers(-300, 300, (20, 9))
    found = tw.kernel(function)(da.from_array(x, 7), xp, da.from_array(i, 7))
    assert_same(found.compute(), function(x, xp, i))
    with pytest.raises(tw.UnsupportedError, match="cumsum"):
        tw.kernel(lambda x: np.cumsum(x, 0))(da.from_array(x, 7))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i] * x[:, i].sum(),
        lambda x, i: (x * x)[i, i[None]] * 2,
        lambda x, i: (x * x).cumsum(0) + x.cumsum(1),
        lambda x, i: x.cumprod(1),
    ],
)
def test_gradients_and_vmap(function):
    torch = pytest.importorskip("torch")
    x, i = torch.randn(4, 5, dtype=torch.float64), torch.tensor([3, 0, 3, -2])
    x[1, 2] = x[2, 1] = x[2, 3] = 0
    kernel = tw.kernel(function)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(kernel)(x, i), transform(function)(x, i))
    batch = torch.stack([x, x + 1]), torch.stack([i, i.flip(0)])
    torch.testing.assert_close(torch.vmap(kernel)(*batch), torch.vmap(function)(*batch))
    assert torch.autograd.gradcheck(kernel, (x.requires_grad_(), i))


def test_an_index_into_a_tensor_is_checked():
    torch = pytest.importorskip("torch")
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        tw.kernel(lambda x, i: x[i] + 1)(torch.ones(9), torch.tensor([0, 9]))


def test_running_extremes_have_pytorchs_gradient():
    torch = pytest.importorskip("torch")
    x, weights = torch.randint(9, (2, 5, 20)).double()
    found = torch.func.grad(tw.kernel(lambda x: (np.maximum.accumulate(x, 1) * weights).sum()))(x)
    assert torch.equal(found, torch.func.grad(lambda x: (x.cummax(1).values * weights).sum())(x))


def test_a_gpus_scatter_is_the_cpus():
    torch = pytest.importorskip("torch")
    given = np.arange(12.0).reshape(3, 4), np.arange(12).reshape(3, 4) % 5
    assert_same(_scatter(*map(torch.tensor, given), (2, 3)).numpy(), _scatter(*given, (2, 3)))


def test_the_source_of_a_gather():
    kernel = tw.kernel(lambda x, i: x[i] + 1)
    assert "ld.global" in kernel.source(np.ones(9), np.zeros(9, int), target="cuda")


@pytest.mark.parametrize("compiled", [False, True])
def test_an_index_that_pytorch_reads_otherwise_is_refused(compiled):
    torch = pytest.importorskip("torch")
    x, i = torch.arange(24.0).view(2, 3, 4), torch.tensor([0, 1, 1])

    def run(function, *arguments):
        kernel = tw.kernel(function)
        return (torch.compile(kernel, backend="eager") if compiled else kernel)(*arguments)

    with pytest.raises(tw.UnsupportedError, match="two steps"):
        run(lambda x, i: x[0, :, i] + 1, x, i)
    with pytest.raises(tw.UnsupportedError, match="uint8"):
        run(lambda x, i: x[0][i] + 1, x, i.byte())
    for function in (lambda x, i: x[i, :, 0] + 1, lambda x, i: x[:, 1, i] + 1):
        assert torch.equal(run(function, x, i), function(x, i))


@pytest.mark.parametrize("sorter", [np.arange(5), np.arange(9) - 9])
def test_a_bad_sorter_is_numpys_error(sorter):
    with pytest.raises(ValueError, match=r"[Ss]orter"):
        tw.kernel(lambda a, v, s: a.searchsorted(v, sorter=s))(np.ones(9), np.ones(3000), sorter)


def test_a_strict_kernel_says_that_its_table_is_not_sorted():
    with pytest.raises(tw.TilewiseError, match="not sorted"):
        tw.kernel(lambda a: np.searchsorted(a, a), strict=True)(np.array([1.0, 3, 2]))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_scan_of_a_tensor_with_no_axes(compiled):
    torch = pytest.importorskip("torch")
    kernels = [tw.kernel(lambda x: np.cumsum(x, 0)), tw.kernel(lambda x: x.cumsum(0))]
    numpys, method = (torch.compile(one, backend="eager") if compiled else one for one in kernels)
    assert numpys(torch.tensor(2.0)).tolist() == [2]
    assert method(torch.ones(2)).tolist() == [1, 2]
    with pytest.raises(tw.UnsupportedError, match=r"np\.cumsum\(x\)"):
        method(torch.tensor(2.0))
