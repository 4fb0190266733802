"""`np.asarray`, `np.zeros`, `len` and their like insist on real arrays and numbers.

So a function that has failed, and that names one of them, gets a second try: a copy of it runs, in
which those names mean the stand-ins of `ops.forms`.
"""

import builtins
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tilewise.ops.forms.creation import STAND_INS
from tilewise.ops.forms.grids import GRID_STAND_INS
from tilewise.tracing.captures import Captures, reachable

_BY_IDENTITY = {id(real): ours for real, ours in (STAND_INS | GRID_STAND_INS).items()}


class _NumPy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return _swapped(getattr(np, name))


def _swapped(value: Any) -> Any:
    if value is np:
        return _NumPy("numpy")
    return _BY_IDENTITY.get(id(value), value)


def names_any(function: Callable[..., Any]) -> bool:
    reads = [it for reads in reachable(function).values() for it in reads]
    return any(
        it.path.variable == "len" or (it.value is not np and _swapped(it.value) is not it.value)
        for it in reads
    )


def with_stand_ins(captures: Captures) -> Callable[..., Any]:
    return captures.copied(_swapped, vars(builtins) | {"len": STAND_INS[len]})
