import copy

import pytest

from tilewise.ops.numerics import tables
from tilewise.passes.expand import _expansion
from tilewise.runtime import functions


@pytest.fixture
def damage_exp(monkeypatch):
    """Calling it scales the first coefficient of exp's float32 polynomials by 1 + 2**-14."""

    def forget_code():
        tables.coefficients.cache_clear()
        _expansion.cache_clear()

    def damage():
        data = copy.deepcopy(tables._DATA)
        for fit in data["polynomials"]["exp/float32"].values():
            fit[0] = (float.fromhex(fit[0]) * (1 + 2**-14)).hex()
        monkeypatch.setattr(tables, "_DATA", data)
        monkeypatch.setattr(functions, "_op_kernels", {})
        forget_code()

    yield damage
    monkeypatch.undo()
    forget_code()
