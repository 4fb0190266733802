import copy

import pytest

from tilewise.ops.numerics import fits
from tilewise.passes.expand import _expansion
from tilewise.runtime import functions


@pytest.fixture
def damage_exp(monkeypatch):
    """Calling it scales the first coefficient of exp's float32 polynomials by 1 + 2**-14."""

    def forget_code():
        fits.coefficients.cache_clear()
        _expansion.cache_clear()

    def damage():
        data = copy.deepcopy(fits._DATA)
        polynomials = data["polynomials"]["exp/float32"]
        for bits, line in polynomials.items():
            first, rest = line.split(",", 1)
            polynomials[bits] = f"{(float.fromhex(first) * (1 + 2**-14)).hex()},{rest}"
        monkeypatch.setattr(fits, "_DATA", data)
        monkeypatch.setattr(functions, "_op_kernels", {})
        forget_code()

    yield damage
    monkeypatch.undo()
    forget_code()
