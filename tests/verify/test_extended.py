"""The reference for float64 agrees with mpmath, and its judge with exact arithmetic."""

import math
from dataclasses import replace

import mpmath
import numpy as np
import pytest

from tests.helpers import cli
from tilewise.ir.dtypes import FLOAT64
from tilewise.ops.registry import OPS
from tilewise.verify import samples
from tilewise.verify.boundaries import boundaries, closest_to_right_angles
from tilewise.verify.cases import Case
from tilewise.verify.close_calls import precise_value
from tilewise.verify.doubles import EXTENDED_ERROR, true_values
from tilewise.verify.judge import judge

LARGEST, TINIEST = np.finfo(float).max, 2.0**-1074
SIGNALLING_NAN = np.uint64(0x7FF0000000000001).view(float)
HARDEST_FOR_SINES = 6381956970095103 * 2.0**797


def assert_agrees_with_mpmath(op, inputs):
    true = true_values(op, inputs)
    is_compared = np.abs(true.numbers.exponent[: len(inputs[0])]) < 1100
    is_compared[true.special_places] = False
    assert is_compared.sum() >= len(is_compared) / 5
    floor = min(op.ulp_floors.values(), default=0)
    for place in np.flatnonzero(is_compared):
        operands = [array[place] for array in inputs]
        value = precise_value(op, *operands)
        error = abs(mpmath.fsub(true.numbers.to_mpmath(place), value, exact=True))
        assert error <= max(abs(value), floor) * EXTENDED_ERROR, operands


@pytest.mark.parametrize("name", sorted(name for name, op in OPS.items() if op.precise))
def test_the_reference_is_as_good_as_the_judge_assumes(name):
    op = OPS[name]
    seeds = range(samples.PAIR_FAMILIES)
    batches = [samples.random_inputs(FLOAT64, op.arity, seed, 12) for seed in seeds]
    assert_agrees_with_mpmath(op, [np.concatenate(it) for it in zip(*batches, strict=True)])


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_it_keeps_its_digits_closest_to_the_zeros_of_sines(name):
    assert_agrees_with_mpmath(OPS[name], [np.append(closest_to_right_angles()[::9], 2.0**1023)])
    assert_agrees_with_mpmath(OPS[name], [np.array([HARDEST_FOR_SINES, -HARDEST_FOR_SINES])])


def test_the_hardest_input_of_all_for_sines_is_among_the_boundaries():
    assert HARDEST_FOR_SINES in boundaries(Case("cos", FLOAT64, ("high",)))


def test_the_edges_of_overflow_and_underflow_are_among_the_boundaries():
    found = boundaries(Case("exp", FLOAT64, ("high",)))
    assert np.isin([math.log(LARGEST), -1022 * math.log(2), -1075 * math.log(2)], found).all()


def test_a_new_op_may_use_any_function_of_mpmath_and_branch():
    op = replace(OPS["exp"], precise=lambda mp, x: mp.besselj(0, x) if x > 1 else mp.mpf(3))
    assert_agrees_with_mpmath(op, [np.linspace(0.1, 5, 21)])


def error_of(name, operands, result):
    inputs = [np.array([it], float) for it in np.atleast_1d(operands)]
    return judge(Case(name, FLOAT64), "high", inputs, np.array([result], float)).max_ulp


@pytest.mark.parametrize(
    ("name", "operands", "result", "error"),
    [
        ("exp", 1, math.e, 0.32553),
        ("exp", 1, math.e - 2.0**-51, 1.32553),
        ("exp2", -1074.5, TINIEST, 1 - 0.5**0.5),
        ("exp2", -1074.5, 0.0, 0.5**0.5),
        ("exp2", -1e300, 0.0, 0),
        ("exp2", -1e300, TINIEST, 1),
        ("exp2", -1e300, -0.0, math.inf),
        ("exp2", 1024, math.inf, 0),
        ("exp2", 1024 - 2.0**-43, math.inf, math.inf),
        ("exp2", 1025, LARGEST, 2**53 + 1),
        ("exp", 1, math.nan, math.inf),
        ("exp", 0, 1, 0),
        ("tanh", 30, 1 + 2.0**-52, 2),
        ("sin", -0.0, 0.0, math.inf),
        ("log", 1, TINIEST, math.inf),
        ("log", -1, math.nan, 0),
        ("log", -1, 0, math.inf),
        ("log", 0, -math.inf, 0),
        ("atan2", (-0.0, -1), -math.pi, 0),
        ("atan2", (-0.0, -1), math.pi, math.inf),
        ("pow", (SIGNALLING_NAN, 0), 1, 0),
        ("pow", (-2, 3), -8, 0),
        ("pow", (-2, 3), 8, math.inf),
        ("hypot", (3 * TINIEST, 4 * TINIEST), 7 * TINIEST, 2),
        ("add", (1, 2.0**-53), 1 + 2.0**-52, 2),
    ],
)
def test_the_error_of_a_made_up_result(name, operands, result, error):
    assert error_of(name, operands, result) == pytest.approx(error, abs=1e-5)


def test_the_command_reports_the_error_of_its_worst_input():
    outcome = cli("verify", "exp", "--dtype", "Float64", "--precision", "high", "--json")
    (result,) = outcome.json["results"]
    assert outcome.status == 0 and result["inputs"] > 2**19 and not result["exhaustive"]
    x = result["worst_input"]
    found = Case("exp", FLOAT64).run("high", [np.array([x])])[0]
    with mpmath.workprec(200):
        error = abs(mpmath.exp(x) - float(found)) / math.ulp(found)
    assert result["max_ulp"] == pytest.approx(float(error), abs=1e-6)
