"""The benchmark judges results soundly, and its tables reach the manual."""

import ml_dtypes
import numpy as np
import pytest

from benchmarks import inputs, report, scaling, speed
from benchmarks.timing import Options


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_an_error_counts_the_floats_between_result_and_truth(dtype):
    results = np.array([0, 0.75, 1.5, 300], dtype)
    bits = results.view(f"u{results.itemsize}")
    for place in range(results.size):
        moved = bits.copy()
        moved[place] += 3
        assert inputs.largest_ulp_error(moved.view(dtype), results.astype(np.float64)) == 3


def test_a_nan_is_never_accurate():
    assert inputs.largest_ulp_error(np.float32([1, np.nan]), np.float64([1, 2])) == np.inf


@pytest.mark.parametrize("op", inputs.RANGES | inputs.SPECIAL_RANGES)
def test_the_two_references_agree(op):
    singles = inputs.arguments_of(op, 20)
    by_mpmath = inputs.true_values(op, [array.astype(np.float64) for array in singles])
    np.testing.assert_allclose(inputs.true_values(op, singles), by_mpmath, rtol=1e-13)


def test_arrays_start_on_a_page():
    array = np.arange(30, dtype=np.float32).reshape(5, 6).T
    copy = inputs.aligned(array)
    assert copy.ctypes.data % 4096 == 0
    assert np.array_equal(copy, array)


def test_the_manual_has_one_place_for_each_table():
    text = "".join(page.read_text("utf-8") for page in report.PAGES)
    places = [name for _, name, _ in report.BLOCK.findall(text)]
    assert sorted(places) == sorted(
        ["headline", "jobs-headline", "jobs-held", "summary", "held", "ops", *speed.OTHERS]
    )


def test_a_measured_table_replaces_its_own_block_only(tmp_path):
    page = tmp_path / "page.md"
    other = "<!-- measured: small -->\nkept\n<!-- end -->\n"
    page.write_text(f"<!-- measured: odd -->\nstale\n<!-- end -->\n{other}")
    table = scaling.odd(Options(ops=("exp",), log2_size=8, quick=True))
    report.update_pages({"odd": table.markdown("Acme 9")}, [page])
    text = page.read_text()
    assert "stale" not in text
    assert "Acme 9" in text and "\n| exp |" in text
    assert text.endswith(f"|\n<!-- end -->\n{other}")
