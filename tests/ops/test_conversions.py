"""cast, quantize and dequantize, against exact rational arithmetic and ONNX's definitions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tilewise as tw

FLOATS = [np.dtype(it) for it in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
INTEGERS = [np.dtype(kind + size) for kind in "iu" for size in "1248"]
DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
HALF = Fraction(1, 2)
TO_WHOLE = {
    "rint": round,
    "round": lambda x: math.floor(x + HALF) if x > 0 else math.ceil(x - HALF),
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "odd": lambda x: int(x) if x.denominator == 1 else math.floor(x) | 1,
}


def to_float(value, dtype, rounding):
    if value == 0 or not math.isfinite(value):
        return float(value)
    info, exact = ml_dtypes.finfo(dtype), Fraction(value)
    exponent = abs(value).bit_length() if isinstance(value, int) else math.frexp(value)[1]
    step = Fraction(2) ** (max(exponent - 1, info.minexp) - info.nmant)
    size = abs(TO_WHOLE[rounding](exact / step) * step)
    if size > float(info.max):
        away = rounding in ("rint", "round", "ceil" if value > 0 else "floor")
        size = math.inf if away else float(info.max)
    return math.copysign(size, value)


def to_integer(value, dtype, rounding):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if isinstance(value, int):
        return (value - low) % (high - low + 1) + low
    if not math.isfinite(value):
        return 0 if math.isnan(value) else high if value > 0 else low
    return min(max(TO_WHOLE[rounding](Fraction(value)), low), high)


def hard_values(dtype):
    """Ties, limits and their neighbours, for every dtype that this one may be cast to."""
    if dtype.kind == "b":
        return np.array([False, True])
    marks = [Fraction(n, 4) for n in (0, 1, 2, 4, 6, 10)]
    marks += [Fraction(2**bits - n, 2) for bits in (8, 9, 16, 17, 32, 33, 64, 65) for n in (0, 1)]
    for info in map(ml_dtypes.finfo, FLOATS[:3]):
        ulp, least = Fraction(float(info.eps)), Fraction(float(info.smallest_subnormal))
        marks += [(1 + ulp * n / 2) * 2**power for n in (1, 3) for power in (0, 14, 30, 62)]
        marks += [least * n / 2 for n in (1, 2, 3, 2 ** (info.nmant + 1) - 1)]
        marks += [(2 - ulp * n / 2) * 2 ** (info.maxexp - 1) for n in (0, 1, 2)]
    marks += [-mark for mark in marks]
    if dtype in INTEGERS:
        near = {int(mark) + n for mark in marks for n in (-1, 0, 1)}
        return np.array([n for n in near if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max], dtype)
    with np.errstate(over="ignore"):
        values = np.array([*map(float, marks), -0.0, 1e300, math.inf, -math.inf]).astype(dtype)
    bits = np.unique(values.view(f"u{dtype.itemsize}"))
    return np.concatenate([bits - 1, bits, bits + 1]).view(dtype)


def python_numbers(array):
    with np.errstate(invalid="ignore"):
        return array.astype(float).tolist() if array.dtype in FLOATS else list(map(int, array))


@pytest.mark.parametrize("target", DTYPES, ids=str)
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_cast_rounds_once_in_every_way(source, target):
    roundings = list(TO_WHOLE)
    if not (source in FLOATS and target in FLOATS[:3] and source != target) or (
        target.itemsize > source.itemsize
    ):
        roundings.remove("odd")
    x = hard_values(source)
    kernel = tw.kernel(lambda x: [tw.cast(x, target, rounding=it) for it in [None, *roundings]])
    default = "trunc" if target in INTEGERS else "rint"
    convert = to_float if target in FLOATS else to_integer
    for rounding, result in zip([default, *roundings], kernel(x), strict=True):
        assert result.dtype == target
        for value, actual in zip(python_numbers(x), python_numbers(result), strict=True):
            expected = int(value != 0) if target.kind == "b" else convert(value, target, rounding)
            assert repr(actual) == repr(expected), (value, rounding)


def test_a_cast_inside_a_16_bit_kernel_rounds_and_nothing_else_does():
    x = np.array([2048], np.float16)
    assert tw.kernel(lambda x: (x + 1) - x)(x) == 1
    assert tw.kernel(lambda x: tw.cast(x + 1, "float16") - x)(x) == 0


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int32"])
def test_quantize_divides_rounds_to_even_shifts_and_saturates(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    scale = np.array([[0.5], [0.1], [3e-5]], np.float32)
    zero_point = np.array([[0], [3], [limits.max]], dtype)
    x = np.concatenate([np.arange(-600, 600) / 4, rng.normal(size=500), [1e30, np.inf, -np.inf]])
    x = x.astype(np.float32)
    expected = np.clip(np.rint(x / scale).astype(float) + zero_point, limits.min, limits.max)
    actual = tw.quantize(x, scale, zero_point, dtype)
    np.testing.assert_array_equal(actual, expected.astype(dtype), strict=True)
    np.testing.assert_array_equal(tw.quantize(x, 0.1, 3, dtype), actual[1])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_dequantize_and_back_for_every_code(dtype):
    codes = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)
    expected = (codes.astype(np.float32) - 100) * np.float32(0.037)
    np.testing.assert_array_equal(tw.dequantize(codes, 0.037, 100), expected, strict=True)
    np.testing.assert_array_equal(tw.quantize(expected, 0.037, 100, dtype), codes, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_chain_on_bytes_is_a_table_with_the_bits_of_its_ops(dtype):
    def chain(codes, scale):
        x = tw.dequantize(codes, scale, 7)
        y = tw.sin(x) * tw.exp(-abs(x))
        return tw.quantize(y, 1 / 128, 5, dtype), y, tw.cast(y, "float16"), y > 0

    kernel = tw.kernel(chain)
    codes = np.random.default_rng(0).integers(256, size=(70, 1001)).astype(dtype)[:, ::-1]
    for scale in (0.05, 0.02, np.float32([[0.1]] * 70)):
        # As int16, the same codes are not tabulated.
        for actual, expected in zip(
            kernel(codes, scale), chain(codes.astype("i2"), scale), strict=True
        ):
            np.testing.assert_array_equal(actual, expected, strict=True)
    last_loop = kernel.source(codes, 1.0, target="aarch64").rpartition("_loop:")[2]
    assert "fmla" not in last_loop and "fmul" not in last_loop
