"""`tw.kernel` as a Python function, and the errors for bad input."""

import math

import ml_dtypes
import numpy as np
import pytest

import tilewise as tw

X = np.linspace(0.5, 3, 6, dtype=np.float32)
BYTES = np.arange(6, dtype=np.uint8)


def test_it_takes_any_dtype_and_keeps_its_functions_name():
    @tw.kernel
    def scale(x, factor=2):
        """Its own words."""
        return x * factor

    for x, factor in [(X, 0.5), (X, 0.25), (X[::2], 4.0), (BYTES, 3), (BYTES[:1], 5)]:
        np.testing.assert_array_equal(scale(x, factor), x * factor, strict=True)
    assert scale(factor=3, x=X)[0] == 1.5 and scale(X)[0] == 1
    assert (scale.__name__, scale.__doc__) == ("scale", "Its own words.")


def test_a_fused_kernel_has_the_bits_of_its_ops_one_by_one():
    def function(x, a):
        return x * a + tw.sin(a * x) ** 2 / a

    x = np.random.default_rng(0).normal(size=999).astype(np.float32)
    np.testing.assert_array_equal(tw.kernel(function)(x, X[:, None]), function(x, X[:, None]))


def test_an_inner_kernel_keeps_a_precision_of_its_own():
    x = np.linspace(-50, 50, 9999, dtype=np.float32)
    fast, exact = tw.sin(x, precision="fast"), tw.sin(x, precision="exact")
    assert (fast != exact).any()
    outer = tw.kernel(lambda x: (tw.sin(x), tw.sin(x, precision="exact")), precision="fast")
    np.testing.assert_array_equal(outer(x), (fast, exact))


def test_hub_is_its_argument_and_duplicate_a_copy():
    assert tw.hub(X) is X
    copy = tw.duplicate(X)
    assert copy.tolist() == X.tolist() and not np.shares_memory(copy, X)


def test_a_chain_of_5000_ops():
    def chain(x):
        for step in range(2500):
            x = x * 0.999 + step % 3
        return x

    np.testing.assert_array_equal(tw.kernel(chain, strict=True)(X), chain(X))


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("tilewise.frontends.python.trace.MAX_NODES", 50)
    with pytest.raises(tw.UnsupportedError, match="limit is 50"):
        tw.kernel(lambda x: sum(x * n for n in range(50)), strict=True)(X)


def test_a_kernel_may_use_a_value_of_the_kernel_around_it():
    outer = tw.kernel(lambda a, b: tw.kernel(lambda z: z + a)(b * 2))
    np.testing.assert_array_equal(outer(X, X * 10), X * 10 * 2 + X)


def test_divmod_is_numpys():
    np.testing.assert_array_equal(tw.kernel(lambda x: divmod(x, -2))(X), divmod(X, -2))
    np.testing.assert_array_equal(tw.kernel(lambda x: divmod(7, x))(X), divmod(7, X))


def inside(function, *arguments):
    return lambda: tw.kernel(function, strict=True)(*arguments or [X])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tw.sin(X.astype(complex)), TypeError, "complex128"),
        (lambda: tw.sin(X.astype(object)), TypeError, "object"),
        (lambda: tw.sin(np.zeros(2, "M8[s]")), TypeError, "datetime64"),
        (lambda: tw.abs(np.zeros(2, ml_dtypes.int4)), TypeError, "int4"),
        (lambda: tw.bitwise_invert(X), TypeError, "bitwise_invert.*float32"),
        (lambda: tw.negative(X > 1), TypeError, "bool"),
        (lambda: tw.add(X, X[:4]), ValueError, r"\(6,\), \(4,\)"),
        (lambda: tw.add(BYTES, 256), ValueError, "256 does not fit uint8"),
        (inside(lambda x: tw.add(x, -1), BYTES), ValueError, "-1 does not fit uint8"),
        (lambda: tw.sin(X, precision="best"), ValueError, "fast, high, exact"),
        (lambda: tw.pow(X, X, precision="exact"), tw.UnsupportedError, "pow"),
        (lambda: tw.cast(X, "float8"), TypeError, "float8"),
        (lambda: tw.cast(X, "int8", rounding="up"), ValueError, "'up'.*rint"),
        (lambda: tw.cast(X, "int8", rounding="odd"), ValueError, "narrower float"),
        (lambda: tw.quantize(X, 1.0, 0, "float32"), TypeError, "integers"),
        (lambda: tw.quantize(X, 1.0, 300, "uint8"), ValueError, "300"),
        (lambda: tw.dequantize(X, 1.0, 0), TypeError, "integer codes"),
        (lambda: tw.kernel("fast"), TypeError, "precision="),
        (inside(lambda x: x if x[0] > 0 else -x), tw.UnsupportedError, r"tw\.where"),
        (inside(lambda x: max(x[0], 0)), tw.UnsupportedError, r"tw\.maximum"),
        (inside(lambda x: math.sin(x[0])), tw.UnsupportedError, r"tw\.sin"),
        (inside(lambda x: x.__setitem__(x.astype(int), 0)), tw.UnsupportedError, "scatter"),
        (inside(lambda x: x.argsort()), tw.UnsupportedError, r"\.argsort.*outside"),
        (lambda: tw.kernel(lambda x: x)(X, precision="fast"), TypeError, "when it is made"),
        (lambda: tw.multiply(X, 10**400), ValueError, "fits no dtype"),
        (lambda: tw.quantize(np.zeros(2, ml_dtypes.int4), 1, 0, "int8"), TypeError, "int4"),
        (lambda: tw.dequantize(BYTES, ml_dtypes.int4(-1), 0), TypeError, "int4"),
        (inside(lambda x: np.argsort(x)), tw.UnsupportedError, r"np\.argsort"),
        (lambda: tw.kernel(lambda x: x + X).source(X), TypeError, "Pass arrays in as arguments"),
        (lambda: tw.kernel(lambda x: None)(X, out=X), TypeError, "does not return arrays"),
        (inside(lambda x: tw.sin(x, out=x)), TypeError, "Return the value"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call()
    assert isinstance(caught.value, tw.TilewiseError)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        (np.zeros(6), TypeError, "float64.*float32"),
        (np.zeros(5, np.float32), ValueError, r"\(5,\)"),
        (read_only(np.zeros(6, np.float32)), ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), [6], [0]), ValueError, "overlap"),
        ((np.zeros(6, np.float32),) * 2, ValueError, "2 arrays"),
        ([0.0] * 6, TypeError, "list"),
    ],
)
def test_a_bad_out_is_refused_and_left_alone(out, error, words):
    with pytest.raises(error, match=words) as caught:
        tw.exp(X, out=out)
    assert isinstance(caught.value, tw.TilewiseError) and not np.any(out)


def test_two_results_cannot_share_memory():
    out = np.zeros(7, np.float32)
    with pytest.raises(ValueError, match="overlap"):
        tw.kernel(lambda x: (x, -x))(X, out=(out[1:], out[:-1]))


def test_results_may_be_columns_of_one_array():
    out = np.zeros((6, 2), np.float32)
    tw.kernel(lambda x: (x + 1, -x))(X, out=(out[:, 0], out[:, 1]))
    np.testing.assert_array_equal(out, np.stack([X + 1, -X], 1))


def test_an_overlap_is_not_scheduled_anew_at_each_call(monkeypatch):
    def smooth(u):
        u[1:-1] = (u[2:] + u[:-2]) / 2

    kernel, ours, theirs = tw.kernel(smooth, inplace=True), X**2, X**2
    for call in range(4):
        if call == 2:
            monkeypatch.delattr("tilewise.runtime.cpu.call.schedule")
        kernel(ours)
        tw.add(ours[1:], 1, out=ours[:-1])
        smooth(theirs)
        np.add(theirs[1:], 1, out=theirs[:-1])
    np.testing.assert_array_equal(ours, theirs)


def test_one_result_in_a_tuple_goes_straight_to_out(monkeypatch):
    monkeypatch.delattr("tilewise.runtime.recording.calls.results.copier")
    kernel, x = tw.kernel(lambda x: (np.sqrt(x) * 2,)), np.full(9000, 4.0)
    for _ in range(3):
        out = np.zeros_like(x)
        [result] = kernel(x, out=(out,))
        assert result is out
        assert np.array_equal(out, x)


def test_a_module_whose_forward_is_a_kernel_is_compiled_and_fused_into_others():
    torch = pytest.importorskip("torch")

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor([2.0, 3.0]))

        @tw.kernel
        def forward(self, x):
            return np.square(x) * self.weight

    module, x = Scale(), torch.tensor([1.0, 2.0])
    torch.compile(module, backend="eager")(x).sum().backward()
    assert module.weight.grad.tolist() == [1, 4]
    assert tw.kernel(lambda x: module.forward(x) + 1)(x).tolist() == [3, 13]
    assert "square" in module.forward.explain(module, x)
