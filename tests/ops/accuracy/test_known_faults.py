"""The ways in which vector math libraries are known to go wrong, looked for in every op.

Faults at zeros, infinities and NaN are in test_special_values.py, overflow inside a 16-bit op in
test_bounds.py, and results that depend on the processor in tests/codegen/test_same_bits.py.
"""

import math

import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits
from tilewise.ir.dtypes import FLOAT32, FLOAT64, HALVES
from tilewise.ops.registry import OPS
from tilewise.runtime.functions import op_kernel
from tilewise.verify import samples
from tilewise.verify.cases import select_cases
from tilewise.verify.close_calls import precise_value
from tilewise.verify.measure import check_inputs

# The fault, the op, the dtype, the inputs and the right result.
CASES = [
    ("overflow on the way", "asinh", "float32", "0x1.969368p+74", "0x1.a396ccp+5"),
    ("overflow on the way", "cosh", "float32", "0x1.636666p+6", "0x1.22b68cp+127"),
    ("overflow on the way", "atan", "float32", "0x1.7b7884p+72", "0x1.921fb6p+0"),
    ("loop tail", "acosh", "float64", "0x1.4e718d7d7625ap+664", "0x1.cd35cd6cad20fp+8"),
    ("cancellation", "erf", "float32", "0x1.a63664p-39", "0x1.dc6a6ep-39"),
    ("cancellation", "gelu", "float32", "-0x1.8p+2", "-0x1.96c966p-28"),
    ("far tail", "sigmoid", "float32", "-0x1.2p+4", "0x1.05a628p-26"),
    ("poor polynomial", "asin", "float32", "0x1.e147aep-2", "0x1.f508a4p-2"),
    ("poor polynomial", "atanh", "float64", "0x1.a82136b16cf4fp-2", "0x1.c33bb0946b7afp-2"),
    ("subnormal", "log", "float32", "0x1.b38fb8p-127", "-0x1.5dfe3p+6"),
    ("large argument", "sin", "float64", "0x1.36fp+15", "0x1.7c57c8312afd6p-1"),
    ("exact point", "cos", "float64", "0x1.921fb54442d18p+1", "-0x1p+0"),
    ("processor", "exp", "float64", "0x1.89fbe76c8b439p+3", "0x1.b2461c6e1a9d2p+17"),
    ("strides", "exp", "float32", "0x1p+1", "0x1.d8e64cp+2"),
    ("signed zero", "minimum", "float32", "0x0p+0 -0x0p+0", "-0x0p+0"),
    ("infinity", "gelu", "float32", "inf", "inf"),
    ("special point", "atan2", "float32", "0x0p+0 0x0p+0", "0x0p+0"),
    ("NaN", "relu", "float32", "nan", "nan"),
    ("NaN", "clip", "float32", "nan 0x0p+0 0x1p+0", "nan"),
    ("16-bit overflow", "softplus", "float16", "0x1.6p+3", "0x1.6p+3"),
]

APPROXIMATIONS = sorted(name for name, op in OPS.items() if op.precise)


@pytest.mark.parametrize(("fault", "name", "dtype", "inputs", "right"), CASES)
def test_a_known_case_is_right(fault, name, dtype, inputs, right):
    operands = [np.full(134, float.fromhex(text), dtype) for text in inputs.split()]
    expected = np.full(134, float.fromhex(right), dtype)
    function = getattr(tw, name)

    results = function(*operands)
    if np.isfinite(expected[0]) and expected[0] != 0 and fault != "exact point":
        np.testing.assert_array_max_ulp(results, expected, 1)
    else:
        assert_same_bits(results, expected)
    assert_same_bits(function(*(array[::-2] for array in operands)), np.full(67, results[0]))
    if dtype != "float64" and name != "atan2":
        assert_same_bits(function(*operands, precision="exact"), expected)


def risky_inputs(dtype):
    """By the fault that they bring out. Each is used with both signs."""
    format_ = np.finfo(dtype)
    largest, smallest = float(format_.max), float(format_.smallest_normal)
    steps = float(format_.eps) * np.array([0.5, 1, 2, 1000])
    top, bottom = math.log(largest), -math.log(smallest)
    return {
        "overflow on the way": [
            *(largest * np.array([1, 0.7, 0.4])),
            *(math.sqrt(largest) * np.array([0.9, 1.1, 1e3])),
            *(top + np.array([-0.1, 0.1, 0.6, 0.8])),
            1.1 * top / 2,
            1.1 * largest ** (1 / 3),
        ],
        "cancellation": [*(1 - steps), *(1 + steps), 3e-12, 1e-7, 1e-4, 0.01, 4, 6],
        "far tail": [9, 10, 13, 18, 21, 26, 37, 50, bottom - 1, bottom + 3, bottom + 12],
        "poor polynomial": np.linspace(0.03, 3.3, 24),
        "subnormal": smallest * np.array([float(format_.eps), 1e-5, 0.85, 1, 1.5]),
        "large argument": [39800, 1e6, 2.0**24, 1e10, 1e22, 1e30, 16367173 * 2.0**72],
        "exact point": [1, 2, 8, 10, 1000, math.pi / 4, math.pi / 2, math.pi, 2 * math.pi],
    }


def risky_operands(dtype, arity):
    sizes = np.concatenate(list(risky_inputs(dtype).values())).astype(dtype)
    x = np.concatenate([sizes, -sizes])
    if arity == 1:
        return [x]
    return [np.tile(x, 3), np.concatenate([x, np.roll(x, 1), np.roll(x, 37)])]


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_float32_is_right_at_risky_inputs(name):
    (case,) = select_cases([name], "float32")
    for precision, tally in check_inputs(case, risky_operands(FLOAT32, case.op.arity)).items():
        assert tally.failures == 0, (precision, tally)


@pytest.mark.parametrize("name", APPROXIMATIONS)
@np.errstate(all="ignore")
def test_float64_is_right_at_risky_inputs(name):
    op = OPS[name]
    inputs = risky_operands(FLOAT64, op.arity)
    for result, rough, *operands in zip(
        op_kernel(name)(*inputs), op.reference(*inputs), *inputs, strict=True
    ):
        # mpmath is slow or fails where a huge input gives a result far out of range.
        is_far = max(map(abs, operands)) > 1e4 and (rough == 0 or op.arity == 1)
        if not np.isfinite(rough) or (is_far and rough in (0, 1, -1, 2, operands[0])):
            assert_same_bits(np.array(result), np.array(rough), map(np.array, operands))
            continue
        true = precise_value(op, *map(float, operands))
        size = max(abs(float(true)), 2.0**-12 if name == "logaddexp" else 0)
        assert abs(float(result) - true) <= math.ulp(size), operands


@pytest.mark.parametrize("name", sorted(OPS))
def test_a_result_depends_on_neither_position_nor_strides(name):
    case = select_cases([name])[0]
    kernel = op_kernel(name, "high")
    for dtype in (case.dtype, FLOAT64) if case.op.precise else (case.dtype,):
        # Ordinary and rare inputs, so that each meets neighbours of both kinds.
        batches = [samples.random_inputs(dtype, case.op.arity, seed, 70) for seed in (0, 1)]
        inputs = [np.concatenate(operand) for operand in zip(*batches, strict=True)]
        results = kernel(*inputs)
        shuffled = np.random.default_rng(0).permutation(140)
        for part in (shuffled, slice(None, None, -3), slice(1, None), slice(69, 72)):
            taken = [array[part] for array in inputs]
            assert_same_bits(kernel(*taken), results[part], taken)


def test_a_cast_to_float16_rounds_once():
    x = np.float64([float.fromhex("0x1.00200004p+0")])
    assert tw.cast(x, "float16") == [float.fromhex("0x1.004p+0")]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_nothing_that_ends_in_16_bits_rounds_twice(dtype):
    ladder = samples.every_value(dtype)[1:0x7B00]
    below, above = ladder[:-1], ladder[1:]
    midpoints = (below.astype(FLOAT64) + above.astype(FLOAT64)) / 2
    assert_same_bits(tw.cast(midpoints * (1 + 2**-40), dtype), above)
    assert_same_bits(tw.cast(midpoints * (1 - 2**-40), dtype), below)

    whole = (midpoints > 2**12) & (midpoints < 2**62)
    assert_same_bits(tw.cast(midpoints[whole].astype(np.int64) + 1, dtype), above[whole])
    assert_same_bits(tw.cast(midpoints[whole].astype(np.int64) - 1, dtype), below[whole])

    # 3 * x is a midpoint that would go down to even, and the tiny term is lost in float32.
    step = 64 * float(np.spacing(dtype.type(1)))
    three, x, tiny = (np.array([it], dtype) for it in (3, 64 + 3 * step, 2**-24))
    assert tw.fma(three, x, tiny, precision="exact") == [192 + 10 * step]
