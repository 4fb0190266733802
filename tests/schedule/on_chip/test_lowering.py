import dataclasses

import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits
from tests.schedule.on_chip.cases import FLOATS, dummy, random_array, unary_kernel
from tilewise.ir.dtypes import DTYPES, FLOAT64, INT4
from tilewise.ops.registry import OPS
from tilewise.runtime.functions import op_kernel
from tilewise.runtime.graph_kernel import traced_function_of
from tilewise.targets.catalog import load_target

_CORE_NAMES = (
    "exp log sqrt rsqrt reciprocal abs relu ceil floor trunc isfinite bitwise_invert hub duplicate "
    "sin cos asin acos atan sinh cosh asinh acosh atanh erf erfc"
)
CORE = _CORE_NAMES.split()
COMPOSED = {op.name for op in OPS.values() for it in op.compositions if not it.without_bits}
SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, -3, 0.5, -0.5, 1e-20, 3e38, -50])


def ops_of(plan):
    return [f"{node.op} {node.dtype.name}" for node in plan._passes[0].program.work]


def on_chip(kernel, *arguments, target="ascend-a2"):
    return kernel.plan(*arguments, target=target).run(*arguments)


def operands(arity):
    """Every combination of special values, then ordinary ones of many sizes."""
    random = np.random.default_rng(0)
    ordinary = random.normal(size=(arity, 2000)) * 10 ** random.uniform(-4, 0.5, (arity, 2000))
    special = np.reshape(np.meshgrid(*[SPECIAL] * arity), (arity, -1))
    return list(np.concatenate([special, ordinary], axis=1, dtype=np.float32))


@pytest.mark.parametrize("target", ["ascend-a2", "ascend-a3", "ascend-a5"])
def test_target_files_state_every_core_op(target):
    assert {name for op in load_target(target).tiles.ops for name in op.names} >= set(CORE)


@pytest.mark.parametrize("name", OPS)
def test_every_op_is_lowered_in_every_dtype_but_float64(name):
    planned = 0
    for dtype in DTYPES:
        arguments = [dummy((8,), dtype)] * OPS[name].arity
        try:
            graph = traced_function_of(op_kernel(name), arguments).graph
        except TypeError:
            continue
        if FLOAT64 not in (dtype, graph.outputs[0].dtype):
            planned += tw.kernel(op_kernel(name)).plan(*arguments, target="ascend-a2").tile_count
    assert planned >= 3


@pytest.mark.parametrize("name", sorted(set(CORE) - {"rsqrt", "bitwise_invert"}))
def test_core_ops_give_the_bits_of_the_cpu(name):
    dtype = FLOATS[CORE.index(name) % 3]
    with np.errstate(over="ignore"):
        x = operands(1)[0].astype(dtype)
    assert_same_bits(on_chip(tw.kernel(op_kernel(name)), x), op_kernel(name)(x))


@pytest.mark.parametrize("name", sorted(COMPOSED - {"fma", "floor_divide"}))
def test_compositions_are_close_and_keep_special_values(name):
    arguments = operands(OPS[name].arity)
    with np.errstate(all="ignore"):
        expected = OPS[name].reference(*(it.astype(np.float64) for it in arguments))
        expected = np.asarray(expected).astype(np.float32)
    plan = tw.kernel(op_kernel(name)).plan(*arguments, target="ascend-a2")
    actual = plan.run(*arguments)
    assert any(warning.startswith(name) for warning in plan.warnings)
    special = ~np.isfinite(expected) | (expected == 0)
    assert_same_bits(actual[special], expected[special], [it[special] for it in arguments])
    # The first ones magnify the rounding of an exponent. The last ones cancel near their zeros.
    magnifying = dict.fromkeys(["pow", "gamma", "gelu", "gelu_tanh", "ndtr", "log_ndtr"], 1.5e-5)
    relative = (magnifying | {"erfinv": 8e-7, "ndtri": 8e-7}).get(name, 4e-7)
    absolute = {"logaddexp": 1e-7, "lgamma": 1e-6, "digamma": 1e-6}.get(name, 1e-44)
    np.testing.assert_allclose(actual[~special], expected[~special], relative, absolute)


@pytest.mark.parametrize("exponent", [2, 3, -2, 0.5, 0, 2.5])
def test_constant_powers(exponent):
    [x] = operands(1)
    kernel = tw.kernel(lambda x: x**exponent)
    np.testing.assert_allclose(on_chip(kernel, x), kernel(x), rtol=3e-6, atol=1e-44)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("sign", "float32"),
        ("isnan", "float16"),
        ("copysign", "float32"),
        ("logical_xor", "float32"),
        ("abs", "int16"),
        ("relu", "int8"),
        ("bitwise_invert", "int32"),
        ("pow", "int8"),
    ],
)
def test_ops_lowered_by_their_own_expansion_are_exact(name, dtype):
    with np.errstate(all="ignore"):
        arguments = [(it * 9).astype(dtype) for it in operands(OPS[name].arity)]
    assert_same_bits(on_chip(tw.kernel(op_kernel(name)), *arguments), op_kernel(name)(*arguments))


def test_a_new_op_record_needs_no_change_here(monkeypatch):
    record = dataclasses.replace(OPS["square"], name="cube", expand=lambda _, x: x * x * x)
    monkeypatch.setitem(OPS, "cube", record)
    x = random_array((50,))
    assert_same_bits(on_chip(tw.kernel(op_kernel("cube")), x), x * x * x)


def test_bfloat16_sin_goes_through_float32():
    plan = unary_kernel("sin").plan(dummy((8,), "bfloat16"), target="ascend-a2")
    assert ops_of(plan) == ["cast float32", "sin float32", "cast bfloat16"]


def test_16_bit_intermediates_stay_in_float32():
    plan = tw.kernel(lambda x: tw.exp(tw.exp(x))).plan(dummy((8,), "float16"), target="ascend-a2")
    assert ops_of(plan) == ["cast float32", "exp float32", "exp float32", "cast float16"]


def test_a_cast_to_the_same_type_vanishes():
    kernel = tw.kernel(lambda x: tw.exp(tw.cast(x, "float16")))
    assert ops_of(kernel.plan(dummy((8,), "float16"), target="ascend-a2")) == ["exp float16"]


def test_rsqrt_divides_a_tile_of_ones_by_the_root():
    x = np.abs(random_array((99,)))
    plan = unary_kernel("rsqrt").plan(x, target="ascend-a5")
    assert sorted(ops_of(plan)) == ["divide float32", "fill float32", "sqrt float32"]
    assert str(plan).count("HIGH_PRECISION") == 2
    assert_same_bits(plan.run(x), 1 / np.sqrt(x))


@pytest.mark.parametrize("name", ["ceil", "floor", "trunc"])
def test_large_integers_survive_rounding(name):
    x = np.int32([2**24 + 1, 2**31 - 1, -(2**31) + 1])
    assert_same_bits(on_chip(unary_kernel(name), x), x)


def test_int32_invert_is_native_on_a5_only():
    kernel, x = unary_kernel("bitwise_invert"), dummy((8,), "int32")
    assert ops_of(kernel.plan(x, target="ascend-a5")) == ["bitwise_invert int32"]
    assert ops_of(kernel.plan(x, target="ascend-a2")) == ["bitwise_xor int32"]


def test_isfinite_takes_int4():
    assert on_chip(unary_kernel("isfinite"), np.arange(-8, 8).astype(INT4)).all()


def test_hub_takes_no_buffer_and_duplicate_copies():
    x = random_array((9, 9), "float64")
    plan = unary_kernel("hub").plan(x, target="ascend-a2")
    assert plan.peak_bytes == 0
    assert plan.run(x) is x
    copy = on_chip(unary_kernel("duplicate"), x)
    assert not np.shares_memory(copy, x)
    assert_same_bits(copy, x)


def test_python_scalars_take_no_buffer_and_may_change():
    kernel, x = tw.kernel(lambda x, a: x * (a + 1)), random_array((64,))
    plan = kernel.plan(x, 0.5, target="ascend-a2")
    assert plan.peak_bytes == 4 * x.nbytes
    assert_same_bits(plan.run(x, 0.1), x * 1.1)


def test_constant_and_repeated_results_are_stored():
    kernel, x = tw.kernel(lambda x: (np.float32(3), x, -x, -x)), random_array((5, 9))
    for actual, expected in zip(on_chip(kernel, x), (np.full_like(x, 3), x, -x, -x), strict=True):
        assert_same_bits(actual, expected)


def test_quantize_and_dequantize():
    kernel = tw.kernel(lambda x: tw.dequantize(tw.quantize(x, 0.02, 3, "int8"), 0.02, 3))
    x = random_array((300,))
    assert_same_bits(on_chip(kernel, x), kernel(x))


def test_float64_tensors_are_refused_and_intermediates_are_warned_of():
    with pytest.raises(tw.UnsupportedError, match="float64"):
        unary_kernel("sin").plan(dummy((8,), "float64"), target="ascend-a2")
    kernel, x = tw.kernel(lambda x: tw.cast(x * 0.5, "float32")), np.arange(9, dtype="int32")
    plan = kernel.plan(x, target="ascend-a2")
    assert plan.warnings == ("multiply: computed in float32, since ascend-a2 has no float64.",)
    assert_same_bits(plan.run(x), np.float32(x / 2))


@pytest.mark.parametrize(
    ("name", "dtype", "target", "precision", "words"),
    [
        ("sin", "float32", "ascend-a2", "high", "±65,504"),
        ("cos", "bfloat16", "ascend-a3", "fast", "±65,504"),
        ("sin", "float16", "ascend-a2", "high", None),
        ("exp", "float32", "ascend-a2", "high", "INTRINSIC"),
        ("exp", "float32", "ascend-a5", "high", None),
        ("exp", "float32", "ascend-a5", "exact", "not correctly rounded"),
        ("rsqrt", "float32", "ascend-a5", "high", "1.5 ULP"),
        ("log", "float32", "ax620e", "high", "does not run it"),
    ],
)
def test_warnings(name, dtype, target, precision, words):
    plan = tw.kernel(op_kernel(name, precision)).plan(dummy((8,), dtype), target=target)
    assert words in str(plan) if words else not plan.warnings


def test_ax620e_runs_ops_as_tables_of_codes():
    x = np.arange(255, dtype=np.float32).reshape(1, 255)
    plan = unary_kernel("sin").plan(x, target="AX630C")
    assert (plan.memory_bytes, plan.workspace_bytes, plan.peak_bytes) == (720_640, 256, 5 * 256)
    input_scale, output_scale = np.float32(254 / 255), np.float32(np.ptp(np.sin(x)) / 255)
    codes = np.rint(np.sin(np.rint(x / input_scale) * input_scale) / output_scale) + 128
    expected = (np.clip(codes, 0, 255) - 128) * output_scale
    np.testing.assert_allclose(plan.run(x), expected, atol=1e-6)


def test_ax620e_runs_a_whole_graph_within_a_few_steps():
    kernel = tw.kernel(lambda x, y: tw.where(x > -9, tw.tanh(x) * y, y) + tw.copysign(y, 1.0))
    x, y = random_array((30, 50), "float16"), random_array((50,), "float16")
    actual, expected = on_chip(kernel, x, y, target="ax620e"), kernel(x, y)
    assert actual.dtype == np.float16
    assert np.abs(actual - expected).max() < 5 * np.ptp(expected) / 255


def write_chip(folder, ops):
    path = folder / "chip.toml"
    path.write_text(f"format = 1\nmemory.bytes = 8192\n[[tiles.ops]]\n{ops}")
    return path


def test_a_chip_that_lacks_an_ingredient_says_which(tmp_path):
    chip = write_chip(tmp_path, 'names = ["multiply"]\ndtypes = ["floats"]')
    assert ops_of(unary_kernel("square").plan(dummy((8,)), target=chip)) == ["multiply float32"]
    with pytest.raises(tw.UnsupportedError, match=r"no sigmoid for float32.*need less"):
        unary_kernel("sigmoid").plan(dummy((8,)), target=chip)


@pytest.mark.parametrize(
    ("ops", "words"),
    [
        ('names = ["multiplay"]\ndtypes = ["floats"]', "Did you mean multiply"),
        ('names = ["sin"]', "dtypes is missing"),
        ('names = ["sin"]\ndtypes = ["fp32"]', "must be one of"),
        ('names = ["sin"]\ndtypes = "any"\nworkspace.bytes_per_element = -4', "must be positive"),
        ('names = ["sin"]\ndtypes = "any"\nworkspaces = 4', "Did you mean workspace"),
    ],
)
def test_faults_in_a_target_file_are_named(tmp_path, ops, words):
    with pytest.raises(ValueError, match=words):
        unary_kernel("sin").plan(dummy((8,)), target=write_chip(tmp_path, ops))


@pytest.mark.parametrize(("dtype", "warns"), [("int32", True), ("int16", False)])
def test_a_cast_to_float64_warns_where_float32_loses_digits(dtype, warns):
    kernel = tw.kernel(lambda x: tw.cast(tw.cast(x, "float64"), dtype))
    plan = kernel.plan(np.zeros(8, dtype), target="ascend-a2")
    assert any("no float64" in text for text in plan.warnings) == warns
