import ast
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import tilewise as tw
from examples.tile_kernels import CASES, cross_entropy
from tests.export.fake_pypto import run_source
from tests.schedule.on_chip.along_axes import PLAIN, TURNED, assert_close, in_float64
from tests.schedule.on_chip.cases import as_tuple, dummy, random_array, unary_kernel
from tilewise.codegen.pypto.source import pypto_source
from tilewise.ops.registry import OPS
from tilewise.runtime.functions import op_kernel
from tilewise.runtime.graph_kernel import traced_function_of
from tilewise.runtime.kernel import graph_of
from tilewise.runtime.plan import Request
from tilewise.targets.catalog import load_target

X, Y = random_array((6, 10)), random_array((6, 10), seed=1)
CODES = np.arange(-300, 300, 10).reshape(6, 10)


def export(kernel, *arguments, target="ascend-a2", names=None):
    traced_function = traced_function_of(graph_of(kernel), arguments)
    names = names or ["x"] * len(arguments), ["out"] * len(traced_function.graph.outputs)
    request = Request(traced_function, arguments, load_target(target), *names)
    source, warnings = pypto_source(request.workload(), request.target, "exported", arguments)
    tile = ast.literal_eval(re.search(r"set_vec_tile_shapes\((.*)\)", source)[1] + ",")
    return SimpleNamespace(source=source, warnings=warnings, tile_shape=tile)


def check(kernel, arguments, expected, passed=None, **options):
    written = export(kernel, *arguments, **options)
    expected = as_tuple(expected)
    results = [np.zeros_like(it) for it in expected]
    tensors = [it for it in passed or arguments if isinstance(it, np.ndarray)]
    tiles = run_source(written.source, "exported", [*tensors, *results])
    assert tiles[0] == written.tile_shape
    for actual, wanted in zip(results, expected, strict=True):
        tolerance = 1e-2 if wanted.itemsize == 2 and wanted.dtype.kind != "i" else 1e-5
        np.testing.assert_allclose(actual.astype(float), wanted.astype(float), tolerance, 1e-6)
    return written


@pytest.mark.parametrize("name", OPS)
@np.errstate(all="ignore")
def test_the_source_of_every_op_computes_it(name):
    op, floats = OPS[name], [X, Y, X - Y]
    arguments = floats[: op.arity]
    if name.startswith("bitwise"):
        arguments = [CODES.astype("int16"), (CODES % 7).astype("int16")][: op.arity]
    expected = op.reference(*(it.astype(float) if it is X else it for it in arguments))
    dtype = op_kernel(name)(*arguments).dtype
    check(tw.kernel(op_kernel(name)), arguments, np.asarray(expected).astype(dtype))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda x, a, b: (x + tw.sin(a * x) / b, 1 - a), [X.astype("float16"), X[:, :1], Y[0]]),
        (lambda x, a: a / x + tw.minimum(a * 2, x), [X, 0.3]),
        (lambda x: tw.where((0 < x) ^ (x < np.inf), x, 2), [X.astype("float16")]),  # noqa: SIM300
        (lambda x, y: tw.where(x > 0, y > 0, False) | True & (x == y), [X, Y]),
        (lambda x, y: (x > y, tw.cos(x)), [X.astype("bfloat16"), Y.astype("bfloat16")]),
        (lambda x: tw.quantize(x, 0.01, 3, "int8"), [X]),
        (lambda x: tw.cast(x * 99, "uint8", rounding="floor"), [X]),
        (lambda q: tw.dequantize(q, 0.5, 3), [CODES.astype("uint8")]),
        (lambda q: (tw.cast(q, "int8"), tw.cast(q, "uint8"), q < 7), [CODES.astype("int16")]),
        (lambda x: (tw.cast(x > 0, "int8"), tw.hub(x), x, np.full_like(x, 2)), [X]),
        (lambda a, b: (a + 1, b * 2), [X, Y[0, :7]]),
        (lambda a, b: a * b, [X.reshape(2, 3, 1, 2, 5), Y[0, :5]]),
    ],
)
def test_the_source_keeps_to_what_pypto_takes(function, arguments):
    kernel = tw.kernel(function)
    written = check(kernel, arguments, kernel(*arguments))
    assert not any("may refuse" in warning for warning in written.warnings)


def test_the_tile_is_the_planned_one():
    kernel, x = unary_kernel("sin"), dummy((4096, 7008), "float16")
    tile = kernel.plan(x, target="ascend-a2").tile_shape
    assert f"pypto.set_vec_tile_shapes{tile}" in export(kernel, x).source


def test_a5_is_exported_with_the_workspace_of_pypto_s_own_sin():
    written = export(unary_kernel("sin"), dummy((10**8,)), target="ascend-a5")
    assert 0.9 < written.tile_shape[0] * (16 + 12) / 253_952 <= 1
    assert "65,504" in written.warnings[0]


@pytest.mark.parametrize(
    ("target", "precision", "call"),
    [
        ("ascend-a2", "high", "pypto.exp(x)"),
        ("ascend-a5", "high", "pypto.exp(x, pypto.PrecisionType.HIGH_PRECISION)"),
        ("ascend-a5", "fast", "pypto.exp(x, pypto.PrecisionType.INTRINSIC)"),
    ],
)
def test_the_precision_flag(target, precision, call):
    assert call in export(tw.kernel(op_kernel("exp", precision)), X, target=target).source


def test_tensor_names_become_safe_identifiers():
    names = ["pypto", "class", "t1", "/a/b:0", "/a/b.0", '"""\nprint(1)', "3", "名", "out", "float"]
    kernel = tw.kernel(lambda *values: tw.minimum(sum(values), np.inf))
    written = check(kernel, [X] * len(names), X * len(names), names=names)
    kinds = [type(statement) for statement in ast.parse(written.source).body]
    assert kinds == [ast.Expr, ast.Import, ast.FunctionDef]
    assert written.source.isascii()


def test_broadcasting_over_five_axes_is_left_to_the_caller():
    a, b = random_array((2, 3, 2, 3, 5)), random_array((2, 1, 2, 1, 5))
    passed = [a, np.broadcast_to(b, a.shape)]
    written = check(tw.kernel(lambda a, b: a * b), [a, b], a * b, passed)
    assert "expand every input to 2x3x2x3x5" in written.warnings[0]


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda x: x + 1, "int64", "add on int64"),
        (lambda x: tw.fmod(x, 3), "int32", "fmod on int32"),
        (lambda x: tw.fmod(x, np.inf), "float32", "fmod with an infinite"),
        (lambda x: x % 3, "uint8", "remainder on uint8"),
        (lambda x: x % 3, "int32", "past 2"),
        (lambda x: x // 3, "int16", "floor_div on int16"),
        (lambda x: x // 3, "int64", "floor_div on int64"),
        (lambda x: -x, "int8", "neg on int8"),
        (lambda x: -x, "int64", "neg on int64"),
        (lambda x: x | 3, "int64", "bitwise_or on int64"),
        (lambda x: tw.cast(x, "uint32"), "float32", "cast from float32 to uint32"),
        (lambda x: tw.cast(x, "bfloat16", rounding="odd"), "float32", "CAST_ODD"),
    ],
)
def test_what_pypto_may_refuse_is_warned_of(function, dtype, message):
    with pytest.warns(UserWarning, match=message) as caught:
        tw.kernel(function).source(CODES.astype(dtype), target="ascend-a2")
    assert caught[0].filename == __file__


CAST_DTYPES = ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]


@pytest.mark.parametrize("source", CAST_DTYPES)
def test_every_cast_goes_by_pairs_that_pypto_has(source):
    values = (CODES * 7 if source.endswith("16") else CODES * 977).astype(source)
    for dtype in CAST_DTYPES:
        kernel = tw.kernel(lambda x, dtype=dtype: tw.cast(x, dtype))
        with np.errstate(all="ignore"):
            assert not check(kernel, [values], kernel(values)).warnings


@pytest.mark.parametrize(
    ("function", "dtype", "tile"),
    [(tw.exp, "float32", 8), (tw.abs, "float16", 16), (tw.isfinite, "float32", 32)],
)
@pytest.mark.parametrize("shape", [(37, 255), (3,), (5000, 3), (9, 100_001)])
def test_the_last_axis_of_a_tile_is_aligned(function, dtype, tile, shape):
    assert export(tw.kernel(function), dummy(shape, dtype)).tile_shape[-1] % tile == 0


def test_the_tile_has_room_for_what_pypto_adds():
    [length] = export(tw.kernel(lambda x: ~x), dummy((10**8,), "bool")).tile_shape
    assert 4 * length + 20.25 * 1024 <= 196_608  # An input and an output, each twice.
    [length] = export(tw.kernel(lambda x, y: x < y), *[dummy((10**8,), "int8")] * 2).tile_shape
    assert (4 + 4 + 1) * length <= 196_608  # They are compared in float32.


@pytest.mark.parametrize(
    ("name", "size", "message"), [("abs", 2**29, "under 18,000"), ("cosh", 10**7, "12 bytes")]
)
def test_a_large_tensor_is_warned_of_and_a_small_one_is_not(name, size, message):
    assert message in " ".join(export(unary_kernel(name), dummy((size,))).warnings)
    assert message not in " ".join(export(unary_kernel(name), dummy((4096,))).warnings)


def test_broadcasting_over_two_axes_is_warned_of():
    arguments = dummy((4, 5, 6)), dummy((5, 1))
    assert "one axis only in fmod" in " ".join(
        export(tw.kernel(op_kernel("fmod")), *arguments).warnings
    )


def test_what_pypto_cannot_take_is_refused():
    with pytest.raises(tw.UnsupportedError, match="PyPTO does not compile for ax620e"):
        export(unary_kernel("sin"), X, target="ax620e")
    with pytest.raises(ValueError, match="empty"):
        export(unary_kernel("sin"), X[:0])


def check_along_axes(function, arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        source = tw.kernel(function).source(*arguments, target="ascend-a2")
    assert not any("may refuse" in str(warning.message) for warning in caught)
    results = tuple(np.zeros_like(result) for result in as_tuple(function(*arguments)))
    run_source(
        source, re.search(r"def (\w+)", source)[1], [*arguments, *map(np.atleast_1d, results)]
    )
    assert_close(results, in_float64(function, arguments))


@pytest.mark.parametrize(("function", "make_arguments"), CASES.values(), ids=CASES)
def test_the_kernels_that_people_write(function, make_arguments):
    check_along_axes(function, make_arguments())


@pytest.mark.parametrize("name", PLAIN)
def test_reductions_slices_and_joins(name):
    # A product of 20,000 factors has more than a few roundings.
    for shape in [(7, 22), (4, 3, 20_000)][: 1 if name == "product" else 2]:
        check_along_axes(PLAIN[name], [random_array(shape), random_array(shape, seed=1)])


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16"])
def test_reductions_of_narrow_integers(dtype):
    check_along_axes(lambda x: (x.max(-1), x.argmin(0), x.sum(-1)), [CODES.astype(dtype)])


def test_labels_may_be_int64():
    check_along_axes(cross_entropy, [X, np.arange(6)])


def test_a_maximum_keeps_nan_although_pypto_s_may_not():
    x = np.where(X > 1.5, np.nan, X)
    assert 0 < np.isnan(x.max(-1)).sum() < len(x)
    check(tw.kernel(lambda x: x.max(-1)), [x], x.max(-1))


def test_more_parts_than_one_concat_takes():
    x = random_array((2, 130))
    check_along_axes(
        lambda x: np.concatenate([x[:, n : n + 1] for n in range(129, -1, -1)], 1), [x]
    )


@pytest.mark.parametrize("function", TURNED.values(), ids=TURNED)
def test_what_is_no_plain_slice_is_refused_at_its_line(function):
    line = function.__code__.co_firstlineno
    with pytest.raises(tw.UnsupportedError, match=rf"^(transpose|indexing) .*\n.*line {line}\)"):
        tw.kernel(function).source(X, Y, target="ascend-a2")
