"""A kernel's call as torch.compile sees it. Imported only while that compiler is at work."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewise.frameworks.torch.calling import call_through_torch
from tilewise.frameworks.torch.compat import constant_when_compiling, object_when_compiling
from tilewise.frameworks.torch.short_call import is_transformed
from tilewise.runtime.kernel import Kernel, kernel_by_token, options_of, token_of, with_keywords


def call_in_graph(kernel: Kernel, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    """One operator in the graph, or where that can't be, a break in the graph."""
    out = named.get("out")
    outs = None if out is None else out if isinstance(out, tuple) else (out,)
    keywords = tuple(name for name in named if name != "out")
    values = (*arguments, *(named[name] for name in keywords))
    fits = (
        any(isinstance(value, torch.Tensor) for value in values)
        and all(isinstance(value, torch.Tensor | int | float) for value in values)
        and all(isinstance(target, torch.Tensor) for target in outs or ())
    )
    token = token_of(kernel)
    # Forward-mode autograd would pass an operator by without a word.
    if not fits or is_transformed(values) or _updates_in_place(token):
        return _call_outside_graph(kernel, arguments, named)
    return call_through_torch(_taking(token, keywords) if keywords else kernel, values, outs)


@constant_when_compiling
def _updates_in_place(token: str) -> bool:
    return options_of(kernel_by_token(token)).inplace


@object_when_compiling
def _taking(token: str, keywords: tuple[str, ...]) -> Kernel:
    return with_keywords(kernel_by_token(token), keywords)


@torch.compiler.disable(reason="Only a call on tensors and Python scalars can be an operator.")  # type: ignore[untyped-decorator]
def _call_outside_graph(kernel: Kernel, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    return kernel(*arguments, **named)
