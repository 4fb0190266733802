"""Products and convolutions: NumPy's results, which of them are fused, and on other arrays."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewise as tw
from tests.fake_gpu import gpu, to_gpu  # noqa: F401

RANDOM = np.random.default_rng(0)


def numbers(*shape, dtype="f8"):
    return RANDOM.integers(-5, 6, shape).astype(dtype)


def einsum(subscripts):
    return lambda *arrays: np.einsum(subscripts, *arrays)


def at(a, b):
    return a @ b


PRODUCTS = [
    *[(at, a, b) for a, b in [((7,), (7,)), ((9, 3), (3,)), ((9,), (9, 5)), ((9, 3), (3, 2))]],
    *[(at, a, b) for a, b in [((2, 1, 5, 3), (4, 3, 2)), ((6,), (2, 6, 5)), ((2, 5, 6), (6,))]],
    *[(at, a, b) for a, b in [((5, 0), (0, 2)), ((0, 3), (3,)), ((5, 1), (1, 6)), ((1,), (1,))]],
    (at, (30, 300), (300,)),
    (lambda a: a @ [1, 0, 2], (5, 3)),
    (lambda a: [[1, 0], [3, 2]] @ a, (2, 5)),
    (lambda a, b: np.matmul(a.T, b[::-1]), (3, 9), (3, 3)),
    (lambda a, b: np.linalg.matmul(a, b), (9, 3), (3, 3)),
    *[
        (np.dot, a, b)
        for a, b in [((7,), (7,)), ((2, 5, 3), (4, 3, 2)), ((5, 3), (3,)), ((), (4,))]
    ],
    (lambda a: np.dot(a, [1, 0, 2]), (5, 3)),
    (lambda a, b: a.dot(b), (6,), (6, 5)),
    (np.inner, (2, 5, 3), (4, 3)),
    (np.vdot, (2, 6), (4, 3)),
    (np.vecdot, (2, 1, 6), (5, 6)),
    (lambda a, b: np.vecdot(a, b, axis=0), (3, 5), (3,)),
    (lambda a, b: np.linalg.vecdot(a, b, axis=-2), (6, 5), (2, 6, 5)),
    (np.tensordot, (5, 2, 2), (2, 2, 3)),
    (lambda a, b: np.tensordot(a, b, 0), (5,), (2, 3)),
    (lambda a, b: np.tensordot(a, b, ([2, 0], [0, 1])), (2, 5, 3), (3, 2)),
    (lambda a, b: np.tensordot(a, b, (0, -1)), (3, 5), (2, 3)),
    (einsum("ij,ij->i"), (5, 6), (5, 6)),
    (einsum("ij,ij"), (5, 6), (1, 6)),
    (einsum("kb, Ab"), (5, 3), (2, 3)),
    (einsum("...ij,...j->i..."), (4, 1, 2, 3), (5, 3)),
    (einsum("i,ij,j"), (5,), (5, 6), (6,)),
    (einsum("i,j->ji"), (5,), (6,)),
    (einsum("ij->j"), (5, 6)),
    (einsum("i...,->..."), (5, 6), ()),
]
if hasattr(np, "matvec"):
    PRODUCTS += [(np.matvec, (5, 2, 3), (5, 3)), (np.vecmat, (3,), (5, 3, 2))]


def calling(function):
    return lambda *arrays: function(*arrays)


def assert_identical(found, wanted):
    assert type(found) is type(wanted)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert found.size == 0 or found.flags.c_contiguous == wanted.flags.c_contiguous
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("case", range(len(PRODUCTS)))
def test_a_product_is_numpys(case):
    function, *shapes = PRODUCTS[case]
    kernel = tw.kernel(calling(function), strict=True)
    for order in "CF":
        arrays = [np.array(numbers(*shape), order=order) for shape in shapes]
        assert_identical(kernel(*arrays), function(*arrays))


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("dtypes", ["? ?", "i1 i1", "u1 i1", "u1 f4", "i8 f4", "f2 f2", "f4 f8"])
def test_dtypes_are_numpys_and_integers_wrap(dtypes, length):
    first, second = dtypes.split()
    a, b = (numbers(20, length, dtype="i8") * 9).astype(first), numbers(length, dtype="i8")
    b = (b > 3 if second == "?" else b).astype(second)
    assert_identical(tw.kernel(at, strict=True)(a, b), a @ b)


def test_a_python_number_counts_as_an_array_and_zero_has_numpys_sign():
    x = numbers(5, 3, dtype="f4")
    assert_identical(tw.kernel(lambda x: np.dot(x, 2.0), strict=True)(x), np.dot(x, 2.0))
    assert not np.signbit(tw.kernel(at, strict=True)(-np.zeros((5, 3)), np.ones(3))).any()


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error), str(error)


def in_place(a, b):
    a @= b
    return a


WRONG = [
    *[(at, a, b) for a, b in [((5, 1), (3,)), ((5, 3), (1, 2)), ((5, 6), (7,)), ((3,), ())]],
    (at, (5, 2, 3), (6, 3, 2)),
    (np.dot, (1,), (4,)),
    (np.vdot, (2, 3), (1,)),
    (np.tensordot, (5, 2, 3), (3, 2)),
    (lambda a, b: np.matmul(a, b, out=a, where=a > 0), (3, 3), (3, 3)),
    *[
        (einsum(text), (5, 3), (3,))
        for text in ("ij,i", "ij,j->k", "i,j", "ij", "i1,1", "...,j->j")
    ],
    *[(np.convolve, a, b) for a, b in [((0,), (3,)), ((5,), (0,)), ((2, 5), (3,))]],
    (lambda a, b: np.correlate(a, b, "wide"), (5,), (3,)),
]


@pytest.mark.parametrize("case", range(len(WRONG)))
def test_errors_are_numpys_and_a_graph_has_one_too(case):
    function, *shapes = WRONG[case]
    arrays = [numbers(*shape) for shape in shapes]
    wanted = outcome(function, *arrays)
    assert issubclass(wanted[0], ValueError | TypeError)
    assert outcome(tw.kernel(calling(function)), *arrays) == wanted
    with pytest.raises((wanted[0], tw.UnsupportedError)):
        tw.kernel(calling(function))(*map(da.from_array, arrays))


@pytest.mark.parametrize(
    "function",
    [
        in_place,
        lambda a, b: np.dot(a, b, out=np.empty((3, 3))),
        lambda a, b: np.matmul(a, b, out=a),
        lambda a, b: np.einsum("ii,ij", a, b),
        lambda a, b: np.einsum("ji", a),
        lambda a, b: np.einsum(a, [0, 1], b, [1, 2]),
        lambda a, b: np.einsum("ij,jk", a, b, optimize=True),
        lambda a, b: a[a > 0] @ b[a > 0],
        lambda a, b: np.convolve(a[a > 0], b[0]),
    ],
)
def test_other_spellings_give_numpys_results_too(function):
    a, b = numbers(3, 3), numbers(3, 3)
    own = a.copy()
    assert_identical(tw.kernel(lambda a, b: function(a, b + 1))(own, b), function(a, b + 1))
    assert_identical(own, a)


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "is_fused"),
    [
        (lambda rgb, w: np.sqrt(abs(rgb @ w)), [(200, 200, 3), (3,)], "f4", True),
        (lambda p, turn: p @ turn.T + 1, [(10_000, 3), (3, 3)], "f8", True),
        (lambda a, x: np.tanh(a @ x), [(30, 30), (30,)], "f8", True),
        (lambda a, x: np.tanh(a) @ x, [(300, 300), (300,)], "f8", True),
        (lambda p, r: r - p * ((r @ r) / (p @ r)), [(10_000,), (10_000,)], "f8", True),
        (at, [(300, 300), (300,)], "i8", True),
        (at, [(10_000, 3), (3, 3)], "f8", True),
        (at, [(1000, 6, 6), (1000, 6, 1)], "f8", True),
        (lambda a, x: np.tanh(a @ x), [(10_000, 3), (3,)], "f8", False),
        (einsum("ij,j"), [(300, 300), (300,)], "f8", True),
        (lambda a, x: np.tanh(a @ x), [(300, 300), (300,)], "f8", False),
        (lambda a, b: np.tanh(a) @ b, [(300, 8), (8, 8)], "f8", False),
        (lambda a, b: np.tanh(a) @ b, [(20, 20), (20, 20)], "i8", False),
        (lambda a, x: np.matmul(a, x, out=x + 1) + 1, [(300, 300), (300,)], "f8", False),
        (lambda a, v: np.convolve(a, v) + 1, [(1000,), (9,)], "f8", True),
        (lambda a, v: np.convolve(a, v) + 1, [(1000,), (65,)], "f8", False),
    ],
)
def test_sizes_decide_what_is_left_to_numpy(function, shapes, dtype, is_fused):
    arrays = [numbers(*shape, dtype=dtype) for shape in shapes]
    kernel = tw.kernel(function)
    np.testing.assert_allclose(kernel(*arrays), function(*arrays), 1e-6, 1e-9)
    assert ("in numpy" not in kernel.explain(*arrays).lower()) == is_fused


def test_a_replay_decides_anew_for_other_sizes():
    def function(a, x):
        return (a @ x) * 2 + 1

    kernel = tw.kernel(function)
    for rows, columns in [(9, 7), (10, 8), (11, 9), (300, 200), (12, 5), (300, 3), (13, 4)]:
        a, x = numbers(rows, columns), numbers(columns)
        assert_identical(kernel(a, x), function(a, x))
    wrong = numbers(12, 7), numbers(8)
    assert outcome(kernel, *wrong) == outcome(function, *wrong)


def test_an_exact_kernel_and_other_libraries_keep_their_own_products():
    a, x = numbers(4, 3), numbers(3)
    assert_identical(tw.kernel(lambda a, x: abs(a) @ x, precision="exact")(a, x), abs(a) @ x)
    masked = np.ma.masked_less(a, 0)
    with pytest.warns(UserWarning, match="its own rules"):
        found = tw.kernel(lambda a, x: np.dot(a + 1, x) + 1)(masked, x)
    assert found.tolist() == (np.dot(masked + 1, x) + 1).tolist()


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("function", [np.convolve, np.correlate])
def test_a_convolution_is_numpys_whichever_array_is_longer(function, mode):
    kernel = tw.kernel(lambda a, v: function(a, v, mode), strict=True)
    for length, taps in [
        (50, 1),
        (50, 4),
        (51, 5),
        (70, 4),
        (4, 4),
        (7, 5),
        (10, 5),
        (4, 7),
        (3, 6),
        (2, 6),
        (1, 3),
    ]:
        a, v = numbers(length), numbers(taps)
        assert_identical(kernel(a, v), function(a, v, mode))


@pytest.mark.parametrize("dtype", ["?", "i1", "f4"])
def test_a_convolution_has_numpys_dtype(dtype):
    a = numbers(40, dtype=dtype)
    for function in (lambda a: np.convolve(a, a[:3]), lambda a: np.correlate(a, [1, -2, 1])):
        assert_identical(tw.kernel(function, strict=True)(a), function(a))


def test_an_infinite_tap_does_not_reach_past_the_ends():
    a, v = np.arange(1.0, 30), np.array([1, np.inf, 2])
    assert_identical(tw.kernel(calling(np.convolve), strict=True)(a, v), np.convolve(a, v))


def turned(points, turn, weights):
    moved = np.tanh(points @ turn.T)
    mixed = moved @ weights[:3] + np.einsum("ij,i->j", moved, weights).dot(weights[:3])
    return np.convolve(mixed, weights[:6], "same")


ARRAYS = [RANDOM.normal(size=shape) for shape in [(40, 3), (3, 3), (40,)]]


def test_a_pickle_holds_products_for_any_sizes():
    kernel = tw.kernel(turned)
    kernel(*ARRAYS)
    opened = pickle.loads(pickle.dumps(kernel))
    for rows in (40, 17):
        arrays = ARRAYS[0][:rows], ARRAYS[1], ARRAYS[2][:rows]
        np.testing.assert_allclose(opened(*arrays), turned(*arrays), 1e-12)
    with pytest.raises(ValueError, match="@ can't sum over axes of the sizes 3 and 1"):
        opened(ARRAYS[0], ARRAYS[1][:, :1], ARRAYS[2])


def test_a_large_product_is_refused_by_name_where_numpy_cannot_take_it():
    a = numbers(20, 20)
    for kernel, given in [(tw.kernel(at, strict=True), a), (tw.kernel(at), da.from_array(a))]:
        with pytest.raises(tw.UnsupportedError, match="@ is a matrix product"):
            kernel(given, given)
    with pytest.raises(tw.UnsupportedError, match="@ is a matrix product"):
        tw.kernel(at).plan(a, a, target="ascend-a2")


def test_products_of_dask_arrays():
    found = tw.kernel(turned)(*(da.from_array(array, 2 + len(array) // 4) for array in ARRAYS))
    np.testing.assert_allclose(found.compute(), turned(*ARRAYS), 1e-12)


@pytest.mark.usefixtures("gpu")
def test_a_gpu_gives_the_same_bits():
    kernel = tw.kernel(turned, strict=True)
    assert_identical(kernel(*map(to_gpu, ARRAYS)).host, kernel(*ARRAYS))


def test_gradients_vmap_and_compiling():
    torch = pytest.importorskip("torch")
    kernel, tensors = tw.kernel(turned), [torch.tensor(one, requires_grad=True) for one in ARRAYS]
    assert torch.autograd.gradcheck(kernel, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(kernel, tensors, fast_mode=True)
    turns = RANDOM.normal(size=(20, 3, 3))
    found = torch.vmap(kernel, (None, 0, None))(tensors[0], torch.tensor(turns), tensors[2])
    wanted = [turned(ARRAYS[0], turn, ARRAYS[2]) for turn in turns]
    np.testing.assert_allclose(found.detach(), wanted, 1e-11)
    compiled = torch.compile(lambda *given: kernel(*given) + 1, backend="aot_eager")
    np.testing.assert_allclose(compiled(*tensors).detach(), turned(*ARRAYS) + 1, 1e-12)


@pytest.mark.parametrize(("window", "axes"), [((2, 3), None), ((3, 2), (1, 1)), (5, 0), (1, 1)])
def test_windows_have_gradients_and_take_dask_arrays(window, axes):
    torch = pytest.importorskip("torch")

    def function(x):
        return np.sin(sliding_window_view(x, window, axes))

    kernel, x = tw.kernel(function), RANDOM.normal(size=(5, 6))
    assert torch.autograd.gradcheck(kernel, [torch.tensor(x, requires_grad=True)], fast_mode=True)
    np.testing.assert_allclose(kernel(da.from_array(x, 2)).compute(), function(x), 1e-14)


def test_the_kernels_between_the_products_of_a_solver_do_not_grow():
    def solve(a, b):
        x, r, p, old = np.zeros_like(b), b.copy(), b.copy(), b @ b
        for _ in range(12):
            q = a @ p
            step = old / (p @ q)
            x += step * p
            r -= step * q
            new = r @ r
            p, old = r + new / old * p, new
        return x

    a, b = np.diag(np.linspace(1, 2, 300)), numbers(300)
    np.testing.assert_allclose(tw.kernel(solve)(a, b), solve(a, b), 1e-10, 1e-13)
    assert len(set(tw.kernel(solve).explain(a, b).splitlines())) <= 9
