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
        for fit in data["polynomials"]["exp/float32"].values():
            fit[0] = (float.fromhex(fit[0]) * (1 + 2**-14)).hex()
        monkeypatch.setattr(fits, "_DATA", data)
        monkeypatch.setattr(functions, "_op_kernels", {})
        forget_code()

    yield damage
    monkeypatch.undo()
    forget_code()
