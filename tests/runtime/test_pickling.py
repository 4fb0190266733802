import copy
import functools
import itertools
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilewise as tw
from tilewise.ir.dtypes import DTYPES, as_dtype
from tilewise.ops.promotion import Operand
from tilewise.runtime.graph_kernel import traced_function_at
from tilewise.runtime.kernel import graph_of

OPERANDS = [Operand(dtype) for dtype in DTYPES]
OPERANDS += [Operand(as_dtype(name), weak=True) for name in ("int64", "float64")]
X = np.linspace(0.25, 3, 12, dtype=np.float32)

inner = tw.kernel(lambda x, n: (tw.exp(x) ** n, n * 2), precision="fast")


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def graph_or_error(graph, operands):
    try:
        traced_function = traced_function_at(graph, operands)
    except Exception:
        return "refused"
    return traced_function.graph.outputs, traced_function.returns_tuple, traced_function.precision


def depends_on_dtype(x, y):
    if x.dtype.kind == "u":
        raise TypeError("signed only")
    return tw.cast(x // 2 if x.dtype.kind == "i" else x / y, y.dtype)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + tw.sin(y * x) ** 2 / y,
        lambda x, y: (x & 3 | y << 1, ~x),
        lambda x, y: [x * (y + 1), tw.add(y, 1) * x, 300 > x, x],  # noqa: SIM300
        lambda x, y: np.where(x > -0.0, np.clip(np.abs(y), None, 7), float("nan")),
        lambda x, y: x * np.float16(0.1) + ml_dtypes.bfloat16(3) - True + np.array(2, "i1") * y,
        lambda x, y: tw.quantize(tw.dequantize(x, y, 3), 0.5, 1, "int8"),
        lambda x, y: tw.hub(tw.cast(tw.gelu(x, approximate="tanh"), "f2", rounding="ceil")),
        lambda x, y: (inner(x, 3)[0], inner(n=y, x=x)[1] * x, tw.cos(x, precision="exact")),
        lambda x, y: tw.clip(1, x, y),
        depends_on_dtype,
    ],
)
def test_a_kernel_never_called_unpickles_to_the_same_graph_for_every_dtype(function):
    kernel = tw.kernel(function, precision="fast")
    original, restored = graph_of(kernel), graph_of(round_trip(round_trip(kernel)))
    pairs = list(itertools.product(OPERANDS, repeat=2))
    expected = [graph_or_error(original, pair) for pair in pairs]
    assert [graph_or_error(restored, pair) for pair in pairs] == expected
    assert expected.count("refused") < len(pairs)


def test_every_way_to_call_it_survives():
    def function(x, /, scale=2, bias=None, *, times=1):
        return (x * scale if bias is None else x * scale + bias) * times

    @functools.wraps(function)
    def decorated(*arguments, **named):
        return function(*arguments, **named)

    for restored in map(round_trip, map(tw.kernel, (function, decorated))):
        for arguments, named in [
            ((), {}),
            ((3,), {}),
            ((3, X), {"times": 5}),
            ((), {"bias": X}),
            ((), {"times": 4, "bias": 1, "scale": X}),
        ]:
            expected = function(X, *arguments, **named)
            np.testing.assert_array_equal(restored(X, *arguments, **named), expected, strict=True)
        with pytest.raises(TypeError, match=r"function does not take \(float32, size=int64\)"):
            restored(X, size=1)


def test_starred_arguments_and_other_callables():
    total = round_trip(tw.kernel(lambda *terms: sum(terms)))
    assert [total(*range(1, count)) for count in (2, 5, 20)] == [1, 10, 190]
    by_name = tw.kernel(lambda **named: named["b"] - named["a"])
    assert by_name(b=5, a=1) == 4
    assert round_trip(by_name)(a=1, b=3) == 2
    assert round_trip(by_name)(a=0.5, b=np.float32(3)) == 2.5
    for function in (np.sqrt, tw.sqrt, functools.partial(tw.pow, precision="fast")):
        arguments = (X, 0.5) if isinstance(function, functools.partial) else (X,)
        np.testing.assert_array_equal(round_trip(tw.kernel(function))(*arguments), np.sqrt(X))


def test_an_unpickled_kernel_is_a_kernel_like_any_other():
    restored = round_trip(inner)
    outer = round_trip(tw.kernel(lambda x: restored(x, 2)[0] + 1))
    np.testing.assert_array_equal(outer(X), inner(X, 2)[0] + 1)


def test_a_deep_chain_does_not_recurse():
    def chain(x):
        for _ in range(5000):
            x = x + 1
        return x

    kernel = tw.kernel(chain, strict=True)
    kernel(X)
    assert round_trip(kernel)(np.int16(7)) == 5007


def test_a_kernel_that_reads_many_dtypes_pickles_for_those_it_has_seen(monkeypatch):
    monkeypatch.setattr("tilewise.serialize.writer._MOST_RECORDED_STEPS", 5000)
    kernel = tw.kernel(lambda a, b, c, d, e: sum(tw.cast(a, it.dtype) for it in (a, b, c, d, e)))
    with pytest.raises(tw.UnsupportedError, match="Call it once"):
        pickle.dumps(kernel)
    expected = kernel(*[X] * 5)
    np.testing.assert_array_equal(round_trip(kernel)(*[X] * 5), expected)


def test_a_function_that_cannot_be_traced_fails_to_pickle_for_that_reason():
    with pytest.raises(TypeError, match=r"tw\.where"):
        pickle.dumps(tw.kernel(lambda x: x if x > 0 else -x))


def test_op_functions_pickle_by_their_public_names():
    for name in ("sin", "cast", "gelu", "where"):
        assert round_trip(getattr(tw, name)) is getattr(tw, name)
        assert b"runtime" not in pickle.dumps(getattr(tw, name))


def test_copies_are_the_kernel_itself():
    assert copy.copy(inner) is inner and copy.deepcopy({"k": inner})["k"] is inner


def test_a_kernel_of_another_programs_main_module_opens_here():
    program = """
import pickle, sys, numpy as np, tilewise as tw
@tw.kernel
def cube(x):
    return x * x * x
cube(np.ones(9))
sys.stdout.buffer.write(pickle.dumps(cube))
"""
    data = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert len(data) < 1000, "too long to be just a graph"
    np.testing.assert_array_equal(pickle.loads(data)(X), X * X * X)


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(tw.UnsupportedError, match="Upgrade"):
        pickle.loads(pickle.dumps(inner).replace(b'"format":3', b'"format":9'))


def frozen_function(x, scale=0.5, *, code):
    """What released/kernels_1.pickle holds. It has every kind of step and of constant."""
    wave = inner(x, 2)[0] + np.sin(x * scale) * np.float16(0.1) - True
    narrow = tw.cast(tw.cast(wave, "bfloat16", rounding="floor"), x.dtype)
    return narrow, tw.quantize(tw.dequantize(code, scale, 3), 0.25, 1, "uint8")


def test_pickles_of_format_1_still_open():
    """Never write this file anew: it stands for the pickles that users have."""
    frozen = pickle.loads((Path(__file__).parents[1] / "released/kernels_1.pickle").read_bytes())
    codes = np.arange(12, dtype=np.int8)
    for arguments in [(X,), (X.astype(np.float16), 2), (X.astype(np.float64), X)]:
        expected = tw.kernel(frozen_function)(*arguments, code=codes)
        for ours, theirs in zip(frozen["mixed"](*arguments, code=codes), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    for name, (kernel, arity, dtype) in frozen["ops"].items():
        graph = traced_function_at(graph_of(kernel), (Operand(as_dtype(dtype)),) * arity).graph
        assert graph.outputs[0].op == name
    assert frozen["function"] is tw.sin


def frozen_update(u, gain, mode):
    """What released/kernels_2.pickle holds, with `inplace`: each step that format 2 adds."""
    u[1:] += np.radians(u[:-1]) * gain
    u[u > 2] = 2
    joined = np.concatenate([u, np.roll(u, 1)]).reshape(2, -1)
    return tw.softmax(joined) if mode == "shares" else joined.mean(0)


FROZEN_WEIGHTS, FROZEN_GAIN = np.float32([0.5, 1, 2, 4]), 3


def frozen_capture(x):
    """What released/kernels_3.pickle holds: an array and a number from outside."""
    return np.tanh(x * FROZEN_WEIGHTS) * FROZEN_GAIN


def test_pickles_of_format_3_still_open():
    """Never write this file anew either."""
    frozen = pickle.loads((Path(__file__).parents[1] / "released/kernels_3.pickle").read_bytes())
    for dtype in ("f4", "f8"):
        x = np.linspace(-1, 1, 8, dtype=dtype).reshape(2, 4)
        np.testing.assert_array_equal(frozen(x), tw.kernel(frozen_capture)(x), strict=True)


def test_pickles_of_format_2_still_open():
    """Never write this file anew either."""
    frozen = pickle.loads((Path(__file__).parents[1] / "released/kernels_2.pickle").read_bytes())
    for dtype, mode in itertools.product(["f4", "f8"], ["shares", "mean"]):
        ours, theirs = X.astype(dtype), X.astype(dtype)
        expected = tw.kernel(frozen_update, inplace=True)(theirs, 3, mode)
        np.testing.assert_array_equal(frozen(ours, 3, mode), expected, strict=True)
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x, mode: x + 1 if mode == "up" else x - 1, {"mode": "up"}),
        (lambda x, *, count: sum(x for _ in range(count)), {"count": 3}),
        (lambda x: x * X * x.ndim, {}),
        (lambda x: np.average(x, 1, weights=X), {}),
    ],
)
def test_a_call_with_constants_is_kept_beside_keywords_and_captured_arrays(function, named):
    kernel, x = tw.kernel(function), np.stack([X, 2 * X])
    kernel(x, **named)
    np.testing.assert_allclose(round_trip(kernel)(x, **named), function(x, **named), 1e-6)


@pytest.mark.parametrize("scan", [np.cumsum, np.nancumprod, np.cumulative_sum])
@pytest.mark.parametrize("x", [np.float32(2), X, X.reshape(3, 4)], ids=np.ndim)
def test_a_scan_gives_a_scalar_an_axis(scan, x):
    restored = round_trip(tw.kernel(lambda x: scan(x, axis=0)))
    np.testing.assert_array_equal(restored(x), scan(x, axis=0), strict=True)


def adding_out(function):
    @functools.wraps(function)
    def wrapper(*arguments, out):
        out += function(*arguments)
        return out

    return wrapper


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(tw.sqrt, precision="high"),
        np.sqrt,
        tw.kernel(lambda x: x + 1),
        tw.kernel(lambda x, out: np.add(out, x, out=out)),
        lambda x, out: np.add(out, x, out=out),
        adding_out(lambda x: x + 1),
    ],
)
def test_out_means_the_same_to_a_function_to_its_kernel_and_to_a_copy(function):
    kernel, wanted = tw.kernel(function), function(X, out=np.ones_like(X))
    for made in (kernel, round_trip(kernel)):
        out = np.ones_like(X)
        assert made(X, out=out) is out
        np.testing.assert_array_equal(out, wanted)


def test_a_decorators_keywords_hand_out_on():
    def accumulate(x, out):
        out += x

    out = np.ones_like(X)
    tw.kernel(functools.wraps(accumulate)(lambda x, **named: accumulate(x, **named)))(X, out=out)
    np.testing.assert_array_equal(out, X + 1)
