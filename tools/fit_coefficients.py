"""Fit every polynomial and constant that the expansions use.

    python -m tools.fit_coefficients [NAME ...]

With names, only those are fitted again. What each is fitted to is in its op's record.
"""

import json
import sys
from pathlib import Path

import mpmath as mp
from mpmath import sqrt

from tilewise.ops.registry import OPS
from tools.minimax import Problem, Real

OUTPUT = Path(__file__).parents[1] / "src/tilewise/ops/numerics/coefficients.json"
WORKING_BITS = 400


FITS = {name: op for op in OPS.values() for name in op.fits}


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


def fit_polynomial(name: str) -> dict[str, list[str]]:
    op = FITS[name]
    fit = op.fits[name]
    function = fit.of or op.precise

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
            if name.endswith("/float32"):
                coefficients = problem.rounded(coefficients, 24)
            reached = float(-mp.log(problem.error(coefficients), 2))
            print(f"{name:24} {terms:2} terms for {bits} bits: {reached:.1f}")
            if reached < bits:
                raise ArithmeticError(f"{name} needs more than {terms} terms for {bits} bits.")
            fitted[str(bits)] = [as_floats(value, 1 if bits <= 53 else 2) for value in coefficients]
    return fitted


def main(names: list[str]) -> None:
    stored = json.loads(OUTPUT.read_bytes())["polynomials"]
    stored |= {name: fit_polynomial(name) for name in names or FITS}
    polynomials = {name: fitted for name, fitted in stored.items() if name in FITS}
    data = {"constants": fit_constants(), "polynomials": polynomials}
    OUTPUT.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
