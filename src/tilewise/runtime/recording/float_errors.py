"""Whether `np.errstate` or `np.seterr` asks for more than warnings, which only NumPy can give."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy._core.umath import _extobj_contextvar

# NumPy keeps its settings there, as one object that is replaced at each change.
# `np.geterr` would take longer than a small call does.
SETTINGS = _extobj_contextvar
current_settings = SETTINGS.get
SETTINGS_GUARD = "{0}() is {1} or {2}() is {3}"

_latest: tuple[Any, bool] = (None, False)


with np.errstate(all="ignore"):
    _IGNORING = current_settings()


def ignoring_float_errors(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def call(first: Any, second: Any) -> Any:
        token = SETTINGS.set(_IGNORING)
        try:
            return function(first, second)
        finally:
            SETTINGS.reset(token)

    return call


def raises_float_errors() -> bool:
    global _latest
    settings, raises = _latest
    if settings is not current_settings():
        raises = not {"ignore", "warn"}.issuperset(np.geterr().values())
        _latest = current_settings(), raises
    return raises
