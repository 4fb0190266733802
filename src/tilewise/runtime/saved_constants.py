"""The constants of a kernel's variants as text, by which a saved kernel knows them again.

The text is only ever compared. Nothing is imported or rebuilt from it.
"""

import json
from enum import Enum
from typing import Any

import numpy as np

from tilewise.runtime.tracer import Keywords
from tilewise.tracing.bindings import Binding
from tilewise.tracing.constants import SEQUENCE, Demand

UNNAMED_CONSTANTS = (
    "Each of its calls had a constant that another process would not know again, such as a lambda "
    "or an open file. Pass a function that has a name, or a string that picks it."
)


class _UnnamedError(Exception):
    pass


def has_constants(binding: Binding) -> bool:
    return any(entry not in (None, (SEQUENCE,)) for entry in binding.key)


def _described(item: Any) -> Any:
    if isinstance(item, tuple):
        return list(map(_described, item))
    if isinstance(item, frozenset):
        return sorted(map(_described, item), key=str)
    if isinstance(item, np.generic):
        return repr(item.item())
    is_dtype = isinstance(item, np.dtype) or type(item).__name__ == "dtype"  # PyTorch's too.
    if is_dtype or item is ... or isinstance(item, str | bytes | int | float | Enum | None):
        return repr(item)
    name = getattr(item, "__qualname__", None) or getattr(item, "__name__", None)
    # Two closures may share a name.
    if not isinstance(name, str) or ("<" in name and not isinstance(item, type)):
        raise _UnnamedError
    return f"{getattr(item, '__module__', '')}:{name}"


def key_text(binding: Binding) -> str | None:
    """None if a constant has no name."""
    try:
        return json.dumps(_described((binding.keywords, binding.key)), separators=(",", ":"))
    except _UnnamedError:
        return None


def _encoded(demand: Demand) -> list[Any]:
    parts = list(demand.parts.items())
    named = [[name, _encoded(it)] for name, it in parts if type(name) in (int, str)]
    return [demand.value, demand.rank, demand.shape, demand.attributes, named]


def _decoded(saved: list[Any]) -> Demand:
    demand = Demand()
    demand.value, demand.rank, demand.shape, attributes, parts = saved
    demand.attributes, demand.parts = tuple(attributes), {name: _decoded(it) for name, it in parts}
    return demand


def encode_demands(demands: dict[Keywords, Demand]) -> list[Any]:
    return [[keywords, _encoded(demand)] for keywords, demand in list(demands.items())]


def decode_demands(saved: list[Any]) -> dict[Keywords, Demand]:
    return {tuple(keywords): _decoded(demand) for keywords, demand in saved}
