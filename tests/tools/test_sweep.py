"""The record of the sweeps describes the present code, and the docs describe the record."""

from dataclasses import replace

import numpy as np
import pytest

from tilewise.ir.dtypes import FLOAT32
from tilewise.verify.cases import Case
from tilewise.verify.measure import check_inputs, measure
from tools import sweep
from tools.accuracy_tables import PAGE, rendered
from tools.sweep_record import add_to_record, read_record, recorded_cases, stale_cases

RECORD = read_record()


def test_every_op_has_been_swept_since_it_last_changed():
    stale = {case.name for case in stale_cases(recorded_cases(), RECORD)}
    assert not stale, "Run: make sweep"


def test_every_sweep_was_thorough_and_within_its_bound():
    for case in recorded_cases():
        for precision in case.precisions:
            result = RECORD[case.name, case.dtype.name, precision]
            assert result.ok and result.max_ulp <= result.bound, result
            if case.dtype.name == "float64":
                assert result.inputs >= 10**8, result
            elif case.op.arity == 1:
                assert result.inputs == 256**case.dtype.itemsize, result
            else:
                assert not result.exhaustive, result
            if case.op.arity == 2 and case.dtype.itemsize == 4:
                assert result.inputs >= 10**8, result


@pytest.mark.parametrize("name", sorted({it.op for it in RECORD.values() if it.max_ulp > 0}))
def test_the_worst_inputs_still_have_their_recorded_errors(name):
    for case in recorded_cases([name]):
        for precision in case.precisions:
            result = RECORD[name, case.dtype.name, precision]
            inputs = [np.array([number], case.dtype) for number in result.worst_input]
            tally = check_inputs(replace(case, precisions=(precision,)), inputs)[precision]
            assert tally.failures == 0, result
            assert tally.max_ulp == pytest.approx(result.max_ulp, abs=1e-4), result


def test_the_tables_in_the_docs_are_current():
    page = PAGE.read_text(encoding="utf-8")
    assert "| `sin` |" in page
    assert page == rendered(page, RECORD), "Run: python -m tools.accuracy_tables"


def test_a_sweep_does_only_what_is_missing_or_changed(tmp_path, monkeypatch):
    swept = []

    def measure_quickly(case, **_):
        swept.append((case.dtype.name, case.precisions))
        return measure(case)

    monkeypatch.setattr(sweep, "measure", measure_quickly)
    record = tmp_path / "record.jsonl"
    fast, high, exact = measure(Case("sqrt", FLOAT32))
    add_to_record([fast, replace(high, fingerprint="older"), exact], record)
    arguments = ["sqrt", "--workers", "1", "--record", str(record)]

    assert sweep.main([*arguments, "--list"]) == 1
    assert sweep.main(arguments) == sweep.main(arguments) == 0
    every = ("fast", "high", "exact")
    assert swept == [("float32", ("high",)), ("float16", every), ("bfloat16", every)]
    assert read_record(record)["sqrt", "float32", "high"] == high
