"""The judge, on results made up for it."""

import mpmath
import numpy as np
import pytest

from tilewise.ir.dtypes import FLOAT32
from tilewise.verify import close_calls
from tilewise.verify.cases import Case
from tilewise.verify.judge import judge

TINIEST = 2.0**-149


def verdict(name, precision, x, results):
    return judge(Case(name, FLOAT32), precision, [np.float32(x)], np.float32(results))


@pytest.mark.parametrize(("precision", "allowed"), [("fast", 3), ("high", 0), ("exact", 0)])
def test_each_precision_has_its_bound(precision, allowed):
    right = np.float32(np.e)  # 0.35 ULP below e
    step = np.spacing(right)
    assert verdict("exp", precision, [1], [right - allowed * step]).failures == 0
    assert verdict("exp", precision, [1], [right - (allowed + 1) * step]).failures == 1


def test_mpmath_decides_what_float64_takes_for_a_tie():
    # silu(x) is a hair above x / 2, so this is not a tie that goes to the even 0.
    assert verdict("silu", "exact", [TINIEST], [TINIEST]).failures == 0
    assert verdict("silu", "exact", [TINIEST], [0]).failures == 1


def test_a_true_tie_goes_to_even():
    assert verdict("exp2", "exact", [-150], [0]).failures == 0
    assert verdict("exp2", "exact", [-150], [TINIEST]).failures == 1


def test_an_exact_op_must_round_its_ties_to_even():
    x = 1 + 2**-12  # Its square is 1 + 2**-11 + 2**-24.
    assert verdict("square", "fast", [x], [1 + 2**-11]).failures == 0
    assert verdict("square", "fast", [x], [1 + 2**-11 + 2**-23]).failures == 1


def test_just_below_a_power_of_two_the_ulp_is_the_smaller_one():
    # float64 has tanh(30) = 1, from which this result would be one ULP off.
    tally = verdict("tanh", "high", [30], [1 + 2**-23])
    assert (tally.failures, tally.max_ulp) == (1, pytest.approx(2))


def test_a_run_of_ties_takes_few_calls_of_mpmath(monkeypatch):
    calls = []
    precise_value = close_calls.precise_value
    monkeypatch.setattr(
        close_calls, "precise_value", lambda *args: calls.append(args) or precise_value(*args)
    )
    units = np.arange(-20_001, 20_002, 2)
    right = np.copysign((units + 1) // 2, units) * TINIEST
    assert verdict("gelu", "exact", units * TINIEST, right).failures == 0
    assert len(calls) <= 10
    assert verdict("gelu", "exact", units * TINIEST, units * TINIEST / 2).failures == 10_001


def test_a_run_that_crosses_its_midpoint_is_split_at_the_right_place():
    x = (np.float32(2**-12).view(np.int32) + np.arange(-80, 80, dtype=np.int32)).view(np.float32)
    with mpmath.workprec(200):
        above = np.array([mpmath.cos(float(it)) > 1 - mpmath.mpf(2) ** -25 for it in x])
    right, wrong = np.where(above, 1, 1 - 2**-24), np.where(above, 1 - 2**-24, 1)
    assert 0 < above.sum() < len(x)
    assert verdict("cos", "exact", x, right).failures == 0
    assert verdict("cos", "exact", x, wrong).failures == len(x)


def test_a_wrong_answer_of_a_predicate_fails():
    x = np.float32([1, np.nan, 2])
    tally = judge(Case("isnan", FLOAT32), "high", [x], np.array([False, True, True]))
    assert (tally.failures, tally.worst_input) == (1, (2,))
