"""A coefficient that is slightly off is caught by the sample, by the sweep and by the record."""

import numpy as np

from tests.helpers import cli
from tilewise.ir.dtypes import FLOAT32
from tilewise.verify.cases import Case
from tilewise.verify.measure import measure
from tilewise.verify.sweep import sweep_blocks
from tools.sweep_record import add_to_record, read_record, stale_cases


def test_a_damaged_coefficient_is_caught(damage_exp, tmp_path):
    case = Case("exp", FLOAT32, ("high",))
    command = ("verify", "exp", "--dtype", "float32", "--precision", "high")
    near_a_third = np.array([0x3EAA0000])
    record = tmp_path / "record.jsonl"
    add_to_record(measure(case), record)
    assert cli(*command).status == 0
    assert sweep_blocks(case, near_a_third)["high"].failures == 0
    assert stale_cases([case], read_record(record)) == []

    damage_exp()

    table = cli(*command)
    assert table.status == 1 and "FAILED" in table.stdout
    report = cli(*command, "--json").json
    assert not report["ok"] and report["results"][0]["max_ulp"] > 1
    assert sweep_blocks(case, near_a_third)["high"].failures > 0
    assert stale_cases([case], read_record(record)) == [case]
