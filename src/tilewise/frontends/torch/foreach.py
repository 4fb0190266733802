"""The `_foreach_` ops as one op for each tensor, which is how eager runs them on the CPU."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from tilewise.frontends.torch.running import why_not_tensor

aten = torch.ops.aten

_SAME_NAMES = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1
    floor frac lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign
    sin sinh sqrt sub tan tanh trunc
"""


def _with_value(op: Callable[..., Any], x: Any, a: Any, b: Any, value: Any = 1) -> Any:
    return NotImplemented if torch.is_tensor(value) else op(x, a, b, value=value)


def _norm(x: Any, order: Any = 2, dtype: Any = None) -> Any:
    return torch.linalg.vector_norm(x, order, dtype=dtype)


_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAMES.split()},
    "addcdiv": partial(_with_value, torch.addcdiv),
    "addcmul": partial(_with_value, torch.addcmul),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "zero": torch.zeros_like,
}


def _one_by_one(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    lists = [arg for arg in args if isinstance(arg, list | tuple)]
    if any(torch.is_tensor(one) and why_not_tensor(one) for values in lists for one in values):
        return NotImplemented
    results = [
        op(*(arg[place] if isinstance(arg, list | tuple) else arg for arg in args), **kwargs)
        for place in range(len(lists[0]))
    ]
    return NotImplemented if results[0] is NotImplemented else results


@cache
def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    packets = {getattr(aten, f"_foreach_{name}"): op for name, op in _OPS.items()}
    return {
        getattr(packet, overload): partial(_one_by_one, op)
        for packet, op in packets.items()
        for overload in packet.overloads()
        if not overload.endswith("out")
    }
