"""The constants and polynomial coefficients that tools/fit_coefficients.py writes."""

import json
from fractions import Fraction
from functools import cache
from importlib.resources import files

from tilewise.ops.numerics.floats import horner
from tilewise.ops.numerics.value import Value

_DATA = json.loads(files(__package__).joinpath("coefficients.json").read_bytes())


def _sum_of_floats(text: str) -> Fraction:
    return sum((Fraction(float.fromhex(part)) for part in text.split()), Fraction())


PI, LN2, LN10, SQRT2, SQRT_PI = (
    _sum_of_floats(_DATA["constants"][name]) for name in ("pi", "ln2", "ln10", "sqrt2", "sqrt_pi")
)


@cache
def coefficients(name: str, bits: int) -> tuple[Fraction, ...]:
    """The shortest fit of this name that is good to `bits`, lowest degree first."""
    fits = _DATA["polynomials"][name]
    enough = min(level for level in map(int, fits) if level >= bits)
    return tuple(map(_sum_of_floats, fits[str(enough)]))


def polynomial(x: Value, name: str, bits: int) -> Value:
    """A fit in float32, whose coefficients were chosen to be floats."""
    return horner(x, coefficients(f"{name}/float32", bits))
