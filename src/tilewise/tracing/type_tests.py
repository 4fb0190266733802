"""The tests that no stand-in can answer, and would fail without a word: `is` and `type(x)`.

They are found in the bytecode of a function, and of the user's functions that it calls.
"""

from collections.abc import Callable
from functools import lru_cache
from inspect import unwrap
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

from tilewise.tracing.captures import instructions, reachable

_LOCALS = ("LOAD_FAST", "LOAD_DEREF")


class TypeTests(NamedTuple):
    # The function's own parameters in `type(name)`.
    typed: frozenset[str]
    # Whether there is an `is True` or an `is False`.
    has_bool_identity: bool
    # What else stands beside an `is`.
    identities: list[Any]


@lru_cache(maxsize=256)
def _scanned(code: CodeType) -> tuple[frozenset[str], bool]:
    steps = [it for it in instructions(code) if it.opname not in ("PUSH_NULL", "COPY")]
    pairs = list(pairwise(steps))
    typed = frozenset(
        after.argval
        for step, after in pairs
        if (step.opname, step.argval) == ("LOAD_GLOBAL", "type")
        and after.opname.startswith(_LOCALS)
    )
    return typed, any(
        before.opname.startswith(_LOCALS) and type(step.argval) is bool and after.opname == "IS_OP"
        for (before, step), after in zip(pairs, steps[2:], strict=False)
    )


def type_tests(function: Callable[..., Any]) -> TypeTests:
    plain = unwrap(function)
    found = reachable(function)
    return TypeTests(
        _scanned(plain.__code__)[0] if plain in found else frozenset(),
        any(_scanned(it.__code__)[1] for it in found),
        [read.value for reads in found.values() for read in reads if read.path.is_compared],
    )
