import ast
import re
from types import SimpleNamespace

import numpy as np
import pytest

import tilewise as tw
from tests.export.fake_pypto import run_source
from tests.tiling.cases import as_tuple, dummy, random_array, unary_kernel
from tilewise.export.pypto.source import pypto_source
from tilewise.ops.registry import OPS
from tilewise.runtime.functions import op_kernel
from tilewise.runtime.kernel import signature_of
from tilewise.runtime.plan import Request
from tilewise.targets.catalog import load_target

X, Y = random_array((6, 10)), random_array((6, 10), seed=1)
CODES = np.arange(-300, 300, 10).reshape(6, 10)


def export(kernel, *arguments, target="ascend-a2", names=None):
    signature = signature_of(kernel, arguments)
    names = names or ["x"] * len(arguments), ["out"] * len(signature.graph.outputs)
    request = Request(signature, arguments, load_target(target), *names)
    source, warnings = pypto_source(request.job(), request.target, "exported", arguments)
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
    check(op_kernel(name), arguments, np.asarray(expected).astype(dtype))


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
        (lambda x: (tw.cast(x > 0, "int8"), tw.hub(x), x, np.float32(2)), [X]),
        (lambda a, b: (a + 1, b * 2), [X, Y[0, :7]]),
        (lambda a, b: a * b, [X.reshape(2, 3, 1, 2, 5), Y[0, :5]]),
    ],
)
def test_the_source_keeps_to_what_pypto_takes(function, arguments):
    kernel = tw.kernel(function)
    written = check(kernel, arguments, kernel(*arguments))
    assert not any("may refuse" in warning for warning in written.warnings)


def test_the_tile_is_the_planned_one():
    kernel, x = unary_kernel("sin"), dummy((4096, 7000), "float16")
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
    assert call in export(op_kernel("exp", precision), X, target=target).source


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


def test_dtypes_that_pypto_may_refuse_are_warned_of():
    assert "add on int64" in export(tw.kernel(lambda x: x + 1), CODES).warnings[0]


def test_what_pypto_cannot_take_is_refused():
    with pytest.raises(tw.UnsupportedError, match="PyPTO does not compile for ax620e"):
        export(unary_kernel("sin"), X, target="ax620e")
    with pytest.raises(ValueError, match="empty"):
        export(unary_kernel("sin"), X[:0])
