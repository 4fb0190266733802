"""SciPy's special functions, for references. SciPy is slow to import, so it loads on first use."""

import importlib
from collections.abc import Callable
from typing import Any


def special_function(name: str) -> Callable[..., Any]:
    return lambda *operands: getattr(importlib.import_module("scipy.special"), name)(*operands)
