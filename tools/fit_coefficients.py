"""Fit every polynomial and constant that the expansions use.

    python -m tools.fit_coefficients [NAME ...]

With names, only those are fitted again. Each fit says which expression its polynomial P stands
in; the weight turns P's error into that expression's relative error.
"""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
from mpmath import sqrt

from tools.minimax import Problem, Real

OUTPUT = Path(__file__).parents[1] / "src/tilewise/ops/numerics/coefficients.json"
WORKING_BITS = 400


class Fit(NamedTuple):
    target: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    low: float
    high: float
    # The number of coefficients for each accuracy that is asked for, in bits.
    terms: Mapping[int, int]


def after_linear(f: Callable[[Real], Real], low: float, high: float, terms: dict[int, int]) -> Fit:
    """f(t) = t + t**2 * P(t)"""
    return Fit(lambda t: (f(t) - t) / t**2, lambda t: t**2 / f(t), low, high, terms)


def odd(f: Callable[[Real], Real], limit: float, terms: dict[int, int], slope: int = 1) -> Fit:
    """f(t) = slope * t + t**3 * P(t**2)"""
    return Fit(
        lambda z: (f(sqrt(z)) / sqrt(z) - slope) / z,
        lambda z: z * sqrt(z) / f(sqrt(z)),
        0,
        limit * limit,
        terms,
    )


def odd_whole(f: Callable[[Real], Real], limit: float, terms: dict[int, int], lead: int = 0) -> Fit:
    """f(t) = lead * t + t * P(t**2)"""
    return Fit(
        lambda z: f(sqrt(z)) / sqrt(z) - lead,
        lambda z: sqrt(z) / f(sqrt(z)),
        0,
        limit * limit,
        terms,
    )


def even(f: Callable[[Real], Real], limit: float, terms: dict[int, int]) -> Fit:
    """f(t) = 1 + t**2 * P(t**2)"""
    return Fit(lambda z: (f(sqrt(z)) - 1) / z, lambda z: z / f(sqrt(z)), 0, limit * limit, terms)


def erf_over_root(square_limit: int, terms: dict[int, int]) -> Fit:
    """erf(t) = u / sqrt(1 + u**2), with u = t + t * P(t**2)"""

    def u(z: Real) -> Real:
        return mp.tan(mp.asin(mp.erf(sqrt(z))))

    return Fit(
        lambda z: u(z) / sqrt(z) - 1,
        lambda z: sqrt(z) / u(z) / (1 + u(z) ** 2),
        0,
        square_limit,
        terms,
    )


def bell_tail(
    scaled: Callable[[Real], Real], pole: int, limit: float, terms: dict[int, int], lead: int = 0
) -> Fit:
    """scaled(a) = lead + P((a - pole) / (a + pole)), for a from 0 to the limit"""

    def whole(q: Real) -> Real:
        return scaled(pole * (1 + q) / (1 - q))

    return Fit(
        lambda q: whole(q) - lead,
        lambda q: 1 / whole(q),
        -1,
        (limit - pole) / (limit + pole),
        terms,
    )


def erfcx(a: Real) -> Real:
    return mp.erfc(a) * mp.exp(a * a)


# Rounding in the argument reductions lets a reduced argument slightly past its nominal range.
FITS = {
    "expm1": after_linear(mp.expm1, -0.3467, 0.3467, {12: 3, 26: 5, 40: 8, 70: 13}),
    "log": odd(lambda s: 2 * mp.atanh(s), 0.1716, {26: 3, 35: 4, 40: 5, 70: 9}, slope=2),
    "sin_pi": odd_whole(mp.sinpi, 0.5001, {26: 5, 40: 7, 70: 10}),
    "atan": odd(mp.atan, 0.4143, {26: 5, 40: 8, 70: 14}),
    "erf": erf_over_root(16, {26: 10, 40: 18, 70: 37}),
    "erf_small": odd_whole(mp.erf, 0.5, {70: 11}),
    "erfc": bell_tail(lambda a: erfcx(a) * (a + 3), 3, 11, {26: 11, 40: 16, 70: 28}),
    # exp(r) = 1 + r + r**2 * P(r)
    "exp/float32": Fit(
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.exp(r),
        -0.3467,
        0.3467,
        {12: 2, 23: 4, 26: 5},
    ),
    # 2**r = 1 + r * P(r)
    "exp2/float32": Fit(
        lambda r: (2**r - 1) / r, lambda r: r / 2**r, -0.5, 0.5, {12: 3, 23: 5, 26: 6}
    ),
    "expm1/float32": after_linear(mp.expm1, -0.3467, 0.3467, {12: 3, 26: 5, 30: 6}),
    "log1p/float32": after_linear(mp.log1p, -0.33334, 0.33334, {12: 4, 23: 8, 26: 9}),
    "softplus/float32": after_linear(mp.log1p, 0, 1, {12: 4, 23: 8}),
    "sin_half_turn/float32": odd(mp.sin, 1.576, {12: 2, 23: 4}),
    "sin/float32": odd(mp.sin, 0.79, {26: 3}),
    "cos/float32": even(mp.cos, 0.79, {26: 4}),
    "tan/float32": odd(mp.tan, 0.79, {12: 3, 23: 6}),
    "asin/float32": odd(mp.asin, 0.5, {12: 2, 26: 5}),
    "atan/float32": odd(mp.atan, 0.55, {26: 6}),
    "atan_unit/float32": odd(mp.atan, 1, {12: 4, 23: 8}),
    "sinh/float32": odd(mp.sinh, 0.3467, {12: 1, 23: 2, 26: 3}),
    "cosh/float32": even(mp.cosh, 0.3467, {12: 1, 26: 3}),
    "tanh/float32": even(lambda t: mp.tanh(t) / t, 0.1734, {12: 1, 23: 2}),
    "erf_small/float32": odd_whole(mp.erf, 0.875, {26: 6}, lead=1),
    # erf(a) = 1 - exp(-a - a * P(a))
    "erf_large/float32": Fit(
        lambda a: -mp.log(mp.erfc(a)) / a - 1,
        lambda a: a * mp.erfc(a) / mp.erf(a),
        0.875,
        4,
        {26: 6},
    ),
    # Past this fit, u only has to stay large.
    "erf/float32": erf_over_root(14, {12: 5, 23: 9}),
    "erfc/float32": bell_tail(lambda a: erfcx(a) * (1 + 2 * a), 2, 9.2, {12: 6, 23: 10}, lead=1),
    "gelu/float32": bell_tail(
        lambda a: erfcx(a / sqrt(2)) * (1 + a), 3, 13, {12: 6, 23: 10}, lead=1
    ),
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


def fit_polynomial(name: str) -> dict[str, list[str]]:
    *problem_data, terms_by_bits = FITS[name]
    fitted = {}
    with mp.workprec(WORKING_BITS):
        problem = Problem(*problem_data)
        for bits, terms in terms_by_bits.items():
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
    kept = json.loads(OUTPUT.read_bytes())["polynomials"] if names else {}
    polynomials = {
        name: kept[name] if names and name not in names else fit_polynomial(name) for name in FITS
    }
    data = {"constants": fit_constants(), "polynomials": polynomials}
    OUTPUT.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
