"""A few of the functions that `python -m tools.random_graphs` makes for as long as one likes."""

import pytest

torch = pytest.importorskip("torch")

from tools.random_graphs import fault_of  # noqa: E402


@pytest.mark.parametrize("seed", range(6))
def test_a_random_function_gives_eagers_results(seed):
    assert fault_of(seed) is None


def test_a_wrong_back_end_is_found_out():
    def slightly_off(module, _):
        return lambda *arguments: [result + 1e-5 for result in module(*arguments)]

    assert "not close" in fault_of(0, slightly_off)
