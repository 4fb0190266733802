"""The parameters whose Python type a function tests, as in `flag is True` or `np.isscalar(a)`.

A stand-in can't see such a test, and would fail it without a word.
"""

import dis
from collections.abc import Callable
from functools import lru_cache
from inspect import unwrap
from itertools import takewhile
from types import CodeType
from typing import Any

_TESTS = ("isinstance", "isscalar", "type")
_NUMBERS = {"bool", "int", "float", "Number", "Real", "Integral", "isscalar", "type"}
_SEQUENCES = {"tuple", "list", "Sequence", "Iterable", "type"}


@lru_cache(maxsize=256)
def _tested(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    numbers, sequences = set(), set()
    steps = [it for it in dis.get_instructions(code) if it.opname not in ("PUSH_NULL", "COPY")]
    for at, step in enumerate(steps[1:-2], 1):
        if not step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            continue
        before, after = steps[at - 1], steps[at + 1]
        if isinstance(after.argval, bool) and steps[at + 2].opname == "IS_OP":
            numbers.add(step.argval)
        elif before.opname.startswith("LOAD") and before.argval in _TESTS:
            call = takewhile(lambda it: not it.opname.startswith("CALL"), steps[at + 1 :])
            names = {before.argval, *(it.argval for it in call if isinstance(it.argval, str))}
            numbers |= {step.argval} if names & _NUMBERS else set()
            sequences |= {step.argval} if names & _SEQUENCES else set()
    return frozenset(numbers), frozenset(sequences)


def tested_parameters(function: Callable[..., Any]) -> tuple[frozenset[str], frozenset[str]]:
    """Those that are tested for being a number or a bool, and those for being a sequence."""
    code = getattr(unwrap(function), "__code__", None)
    is_ours = str(getattr(function, "__module__", "")).startswith("tilewise")
    return (frozenset(), frozenset()) if code is None or is_ours else _tested(code)
