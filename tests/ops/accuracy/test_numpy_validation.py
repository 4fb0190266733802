"""NumPy's umath validation sets, read from the installed package."""

import csv
from pathlib import Path

import numpy as np
import pytest

from tests.numbers import assert_same_bits
from tilewise.ops.registry import OPS, PRECISIONS
from tilewise.runtime.functions import op_kernel
from tilewise.verify.close_calls import precise_value

PREFIX = "umath-validation-set-"
FILES = {
    path.stem.removeprefix(PREFIX): path
    for path in (Path(np.__file__).parent / "_core" / "tests" / "data").glob(f"{PREFIX}*.csv")
}
NAMES = sorted(name for name, op in OPS.items() if op.ufunc in FILES)
# The sets hold rounded results, so these are the bounds as whole steps from those.
FLOAT32_STEPS = {"fast": 4, "high": 1, "exact": 1}


def read_set(name, dtype):
    """The inputs, the results, and NumPy's own tolerance."""
    lines = FILES[OPS[name].ufunc].read_text(encoding="utf-8").splitlines()
    rows = [row for row in csv.reader(lines) if row and row[0] == f"np.{dtype}"]
    bits = [(int(row[1], 16), int(row[2], 16)) for row in rows]
    x, expected = np.array(bits, f"u{np.dtype(dtype).itemsize}").view(dtype).T
    return x, expected, max(int(row[3]) for row in rows)


def assert_within(results, expected, steps, x):
    special = ~np.isfinite(expected)
    assert_same_bits(results[special], expected[special], [x[special]])
    np.testing.assert_array_max_ulp(results[~special], expected[~special], steps)


def test_the_sets_are_installed():
    assert len(NAMES) >= 19


@pytest.mark.parametrize("name", NAMES)
def test_float32_meets_numpys_set(name):
    x, expected, _ = read_set(name, "float32")
    for precision in PRECISIONS:
        assert_within(op_kernel(name, precision)(x), expected, FLOAT32_STEPS[precision], x)

    # A few rows are not correctly rounded. "exact" may differ only by being closer.
    exact = op_kernel(name, "exact")(x)
    for place in np.flatnonzero((exact != expected) & ~np.isnan(expected)):
        true = precise_value(OPS[name], float(x[place]))
        assert abs(float(exact[place]) - true) < abs(float(expected[place]) - true)


@pytest.mark.parametrize("name", NAMES)
def test_float64_meets_numpys_set(name):
    x, expected, tolerance = read_set(name, "float64")
    assert_within(op_kernel(name)(x), expected, tolerance, x)
