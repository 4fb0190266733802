"""Fit every polynomial and constant that the expansions use.

    python -m tools.fit_coefficients [NAME ...]

With names, which may hold a *, only those and any new ones are fitted. What each is fitted to is in
its op's record.
"""

import fnmatch
import json
import sys
from pathlib import Path

import mpmath as mp
from mpmath import sqrt

from tilewise.ops.numerics.fits import Constants, Fit
from tilewise.ops.registry import OPS
from tools.minimax import Problem, Real

OUTPUT = Path(__file__).parents[1] / "src/tilewise/ops/numerics/coefficients.json"
WORKING_BITS = 400
_DIGITS = {"float32": 24, "float64": 53}

FITS = {name: op for op in OPS.values() for name, it in op.fits.items() if isinstance(it, Fit)}
LISTS = {
    name: it for op in OPS.values() for name, it in op.fits.items() if isinstance(it, Constants)
}


def as_floats(number: Real, count: int) -> str:
    """The number as a sum of up to `count` float64 values, in hexadecimal."""
    parts = []
    while len(parts) < count and (number or not parts):
        parts.append(float(number))
        number -= parts[-1]
    return " ".join(part.hex() for part in parts)


def fit_constants() -> dict[str, str]:
    with mp.workprec(WORKING_BITS):
        values = {"pi": +mp.pi, "ln2": mp.log(2), "ln10": mp.log(10)}
        values |= {"sqrt2": sqrt(2), "sqrt_pi": sqrt(mp.pi)}
        return {name: as_floats(value, 6) for name, value in values.items()}


def fit_list(name: str) -> list[str]:
    """A line for each row."""
    of, words, columns = LISTS[name]
    with mp.workprec(WORKING_BITS):
        numbers = [as_floats(mp.mpf(value), words) for value in of(mp)]
    return [", ".join(numbers[at : at + columns]) for at in range(0, len(numbers), columns)]


def fit_polynomial(name: str) -> dict[str, str]:
    op = FITS[name]
    fit = op.fits[name]
    assert isinstance(fit, Fit)
    function, digits = fit.of or op.precise, _DIGITS.get(name.rpartition("/")[2])

    def target_and_weight(v: Real) -> tuple[Real, Real]:
        assert function is not None
        t, base, factor = fit.form(v)
        value = function(mp, t)
        return (value - base) / factor, factor / value * fit.gain(mp, t)

    fitted = {}
    with mp.workprec(WORKING_BITS):
        problem = Problem(target_and_weight, fit.low, fit.high)
        for bits, terms in fit.terms.items():
            coefficients = problem.minimax(terms)
            if digits:
                coefficients = problem.rounded(coefficients, digits)
            reached = float(-mp.log(problem.error(coefficients), 2))
            print(f"{name:24} {terms:2} terms for {bits} bits: {reached:.1f}")
            if reached < bits:
                raise ArithmeticError(f"{name} needs more than {terms} terms for {bits} bits.")
            words = 1 if bits <= 53 else 2
            fitted[str(bits)] = ", ".join(as_floats(value, words) for value in coefficients)
    return fitted


def main(names: list[str]) -> None:
    data = json.loads(OUTPUT.read_bytes()) | {"constants": fit_constants()}
    chosen = {it for name in names or ["*"] for it in fnmatch.filter([*FITS, *LISTS], name)}
    for kind, wanted, find in (("polynomials", FITS, fit_polynomial), ("lists", LISTS, fit_list)):
        stored = data.get(kind, {})
        data[kind] = {
            name: find(name) if name in chosen or name not in stored else stored[name]
            for name in wanted
        }
    OUTPUT.write_text(json.dumps(data, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
