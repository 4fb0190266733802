"""What is computed with symbols holds for all values that meet the guards that it has left."""

import operator
import random

import pytest

from tilewise.codegen.python import Arithmetic
from tilewise.ir.loops import Program
from tilewise.ir.size_arithmetic import maximum, minimum
from tilewise.ir.symbols import Symbols

_STEPS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
_STEPS += [
    minimum,
    maximum,
    lambda a, b: abs(a),
    lambda a, b: a + (a == b),
    lambda a, b: a * (a < b),
]
_STEPS += [lambda a, b: abs(a).bit_length(), lambda a, b: int(a) + b if a > 20 else b - 1]


def run(seed, values):
    choose, values = random.Random(seed), [*values, 1, 2, -3, 8]
    for _ in range(8):
        step, first, second = choose.choice(_STEPS), choose.choice(values), choose.choice(values)
        divides = step in (operator.floordiv, operator.mod)
        values.append(0 if divides and not second else step(first, second))
    return values[-4:]


@pytest.mark.parametrize("first_seed", range(0, 1200, 300))
def test_symbols_give_what_integers_give(first_seed):
    served = 0
    for seed in range(first_seed, first_seed + 300):
        choose, symbols = random.Random(seed), Symbols()
        hints = [choose.randint(-5, 30) for _ in range(3)]
        sizes = tuple(symbols.symbol(f"n{place}", hint) for place, hint in enumerate(hints))
        results = run(seed, sizes)
        code = Arithmetic(Program(symbols, (sizes,), []), [1])
        evaluate = code.compiled(code.tuple(results))
        assert list(evaluate(*hints)) == run(seed, hints)
        for _ in range(20):
            others = [hint + choose.randint(-6, 6) for hint in hints]
            if (found := evaluate(*others)) is not None:
                assert list(found) == run(seed, others)
                served += 1
    assert served > 1000
