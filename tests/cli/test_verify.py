import math

import numpy as np
import pytest

import tilewise as tw
from tests.helpers import cli


def test_the_reported_error_is_that_of_the_worst_input():
    outcome = cli("verify", "SIN", "--dtype", "Float32", "--precision", "FAST", "--json")
    assert outcome.status == 0 and outcome.json["ok"]
    (result,) = outcome.json["results"]
    assert (result["op"], result["dtype"], result["precision"]) == ("sin", "float32", "fast")
    assert result["inputs"] > 2**19 and not result["exhaustive"]

    exact = np.sin(result["worst_input"])
    error = abs(float(tw.sin(np.float32(result["worst_input"]), precision="fast")) - exact)
    assert result["max_ulp"] == pytest.approx(error / (math.ulp(exact) * 2**29))


def test_what_is_left_out_means_all_that_the_op_has():
    results = cli("verify", "tanh,hypot", "--json").json["results"]
    assert {(it["op"], it["dtype"], it["precision"]) for it in results} == {
        (op, dtype, precision)
        for op in ("tanh", "hypot")
        for dtype in ("float32", "float16", "bfloat16")
        for precision in ("fast", "high", "exact")
        if (op, precision) != ("hypot", "exact")
    }


def test_the_table_tells_samples_from_sweeps():
    outcome = cli("verify", "sqrt", "add", "--dtype", "float16", "--precision", "high")
    rows = {line.split()[0]: line for line in outcome.stdout.splitlines() if line}
    assert "all 2^16" in rows["sqrt"] and "sampled" in rows["add"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("sine", ["'sine'", "acos, acosh"]),
        ("cast", ["approximates nothing", "acos, acosh"]),
        ("sin --dtype float8", ["float8", "float32, float16, bfloat16"]),
        ("sin --dtype float64 --precision exact", ["sin", "float64", "high"]),
        ("sin --dtype int8", ["integers into floats", "float32"]),
        ("bitwise_and --dtype float32", ["bitwise_and", "integers"]),
        ("sin --precision best", ["best", "fast, high, exact"]),
        ("pow --precision exact", ["pow", "high"]),
        ("sin --target ax650", ["ax650", "cpu"]),
        ("sin --target abacus", ["abacus", "cpu"]),
    ],
)
def test_a_bad_request_lists_what_would_do(arguments, words):
    outcome = cli("verify", *arguments.split())
    assert (outcome.status, outcome.stdout) == (2, "")
    assert all(word in outcome.stderr for word in words), outcome.stderr
