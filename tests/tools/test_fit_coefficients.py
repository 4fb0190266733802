import json

import mpmath as mp
import pytest

from tools import fit_coefficients
from tools.minimax import Problem

STORED = json.loads(fit_coefficients.OUTPUT.read_bytes())


@pytest.mark.parametrize("name", fit_coefficients.FITS)
def test_fits_are_reproduced_bit_for_bit(name):
    assert fit_coefficients.fit_polynomial(name) == STORED["polynomials"][name]


def test_nothing_is_stored_but_the_fits_and_constants():
    assert set(STORED["polynomials"]) == set(fit_coefficients.FITS)
    assert STORED["lists"] == {it: fit_coefficients.fit_list(it) for it in fit_coefficients.LISTS}
    assert STORED["constants"] == fit_coefficients.fit_constants()


def test_the_best_quadratic_for_a_cube_is_chebyshevs():
    problem = Problem(lambda t: (t**3, mp.mpf(1)), -1, 1)
    coefficients = problem.minimax(3)
    assert list(map(float, coefficients)) == pytest.approx([0, 0.75, 0], abs=1e-4)
    assert float(problem.error(coefficients)) == pytest.approx(0.25, abs=1e-4)
